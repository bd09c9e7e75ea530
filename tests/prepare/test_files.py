"""A file gives the same tokens however it was saved, or a message that names the cause."""

import csv
import gzip
import io
import json

import pyarrow
import pyarrow.parquet
import pytest

from tests.prepare.stage import chat, jsonl

END = "<|im_end|>"
ROWS = [
    {"prompt": 'Say "é", twice;\nthen\u2028stop', "completion": "é, é", "id": "1"},
    {"prompt": "Price of 🙂?", "completion": "4.50", "id": "2"},
]
TABLE = pyarrow.Table.from_pylist(ROWS)
LINES = jsonl(ROWS)


def table(delimiter=",", header=("prompt", "completion", "id"), **options):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n", **options)
    writer.writerows([header, *(row.values() for row in ROWS)])
    return text.getvalue()


def parquet(content=TABLE):
    data = io.BytesIO()
    pyarrow.parquet.write_table(content, data, row_group_size=1)
    return data.getvalue()


def arrow(open_writer):
    data = io.BytesIO()
    with open_writer(data, TABLE.schema) as writer:
        writer.write_table(TABLE)
    return data.getvalue()


def zstd(data):
    return pyarrow.compress(data, "zstd", asbytes=True)


SAVED_FORMS = {
    "bom.jsonl": LINES.encode("utf-8-sig"),
    "crlf.jsonl": LINES.replace("\n", "\r\n"),
    "cr.jsonl": LINES.replace("\n", "\r"),
    "utf16.jsonl": LINES.encode("utf-16"),
    "utf16-no-mark.jsonl": LINES.encode("utf-16-be"),
    "utf32.jsonl": LINES.encode("utf-32"),
    "blank-lines.jsonl": "\n \n" + LINES.replace("\n", "\n\n").rstrip(),
    "joined.jsonl": LINES.replace("\n", "\n\ufeff"),
    "commas.jsonl": LINES.replace("\n", ",\n"),
    "escaped.jsonl": "".join(json.dumps(row) + "\n" for row in ROWS),
    "indented.jsonl": "".join(json.dumps(row, indent=2) + "\n" for row in ROWS),
    "lines.json": LINES,
    "array.json": json.dumps(ROWS),
    "array.jsonl": json.dumps(ROWS, indent=1).encode("utf-16"),
    "no-suffix": LINES,
    "a.jsonl.gz": gzip.compress(LINES.encode()),
    "a.jsonl.zst": zstd(LINES.encode()),
    "a.csv": table(),
    "a.tsv": table("\t"),
    "a.csv.zst": zstd(table().encode()),
    "excel.CSV": table(";").replace("\n", "\r\n").encode("utf-8-sig"),
    "excel.txt": table("\t").encode("utf-16"),
    "hint.csv": "sep=;\n" + table(";"),
    "title.csv": "Support answers, May,\n,,\n" + table() + ",,\n\n",
    "capitals.csv": table(header=("PROMPT", " Completion ", "Id"), quoting=csv.QUOTE_ALL),
    "a.parquet": parquet(),
    "a.parquet.gz": gzip.compress(parquet()),
    "file.arrow": arrow(pyarrow.ipc.new_file),
    "stream.arrow": arrow(pyarrow.ipc.new_stream),
}


def test_every_saved_form_gives_the_clean_tokens(stage):
    clean = stage(ROWS)
    assert clean.targets == [["é, é" + END], ["4.50" + END]]
    assert ROWS[0]["prompt"] in clean.texts[0]
    paths = [stage.write(name, content) for name, content in SAVED_FORMS.items()]
    result = stage(*paths, top={"preview": {}})
    found = {path.name: [] for path in paths}
    for example in result.all("example"):
        found[example["file"].rpartition("/")[2]].append((example["input_ids"], example["labels"]))
    assert found == dict.fromkeys(SAVED_FORMS, clean.examples)
    assert "title.csv: skipped the text above the header" in result.inputs["warnings"][-1]


def test_single_object_is_one_row(stage):
    path = stage.write("one.json", json.dumps(chat("q", "a"), indent=2))
    assert stage(path).targets == [["a" + END]]


def test_array_is_read_across_its_buffers(stage):
    rows = [{"input_ids": [1, n], "other": "é\\" * (n * 37 % 4000)} for n in range(700)]
    path = stage.write("big.json", json.dumps(rows, indent=1))
    assert path.stat().st_size > 4 * 2**20
    assert [ids for ids, _ in stage(path).examples] == [row["input_ids"] for row in rows]


def test_typed_tables(stage):
    paths = [
        stage.write("spaced.csv", 'prompt, completion\nq, "a, b"\n'),
        stage.write("bare.tsv", 'prompt\tcompletion\nq\t"Hi" she said\n'),
        stage.write("twice.csv", "prompt,completion\nq,1\nprompt,completion\nq,2\n"),
        stage.write(
            "numbers.parquet", parquet(pyarrow.table({"prompt": "qq", "completion": [3, 0.5]}))
        ),
    ]
    answers = ["a, b", '"Hi" she said', "1", "2", "3", "0.5"]
    assert stage(*paths).targets == [[answer + END] for answer in answers]


def test_messages_in_a_cell_may_be_json_or_printed_by_python(stage):
    messages, text = chat("q", 'it\'s "é"\n\\n')["messages"], io.StringIO()
    messages[0]["name"] = None
    csv.writer(text).writerows([["messages"], [json.dumps(messages)], [messages], ["[{'a': f()}]"]])
    result = stage(stage.write("a.csv", text.getvalue()), bad_rows="drop")
    assert result.targets == [['it\'s "é"\n\\n' + END]] * 2
    assert "row 4: messages is not valid JSON" in result.notes["bad_row"]["examples"][0]


def test_spaces_around_a_cell_are_kept_and_counted(stage):
    result = stage(stage.write("a.csv", "Notes\ntext\n  x = 1\ny\n"))
    assert result.texts == ["  x = 1<|endoftext|>", "y<|endoftext|>"]
    assert "cells begin or end (rows: 1)" in result.inputs["warnings"][1]


def test_folders_and_globs_are_read_in_name_order(stage):
    names = [
        "d/a.jsonl",
        "d/b/c.jsonl",
        "d/c [1].jsonl",
        "d/.hidden.jsonl",
        "d/state.json",
        "d/x.py",
    ]
    for number, name in reversed(list(enumerate(names))):
        stage.write(name, [{"input_ids": [0, number]}])
    (stage.folder / "d/b/loop").symlink_to(stage.folder / "d")
    entries = ["d", "d/*.jsonl", "d/c [1].jsonl", "d/a*"]
    result = stage(*(stage.folder / entry for entry in entries))
    assert [ids[1] for ids, _ in result.examples] == [0, 1, 2, 0, 2, 2, 0]
    assert "skipped 1 of its files" in result.inputs["warnings"][0]
    assert "does not exist" in stage(stage.folder / "absent.jsonl").refusal
    assert "matches no file" in stage(stage.folder / "d/*.csv").refusal


GOOD = '{"input_ids": [1, 2]}\n'
HEADER = "input_ids,id\n"
UNREADABLE = [
    ("a.jsonl", GOOD + "\n" + GOOD[:-3], "a.jsonl row 3: the row is not valid JSON"),
    ("a.jsonl", '{"input_ids": [1,\n' + GOOD, "a.jsonl row 1: the row is not valid JSON"),
    ("a.jsonl", '{"text": "a", "text": "b"}', 'row 1: the key "text" appears twice'),
    ("a.jsonl", b'{"text": "caf\xe9"}', "row 1: byte 0xE9 after 'caf' is not UTF-8"),
    ("a.jsonl", '{"text": "a\\ud83d"}', "row 1: \\ud83d after 'a' is half of a character"),
    ("a.jsonl", "\n", "data.train has no rows"),
    ("a.json", f"[{GOOD},", "row 2: the file is not valid JSON: it ends before"),
    (
        "a.json",
        f"[{GOOD}{GOOD}]",
        "row 2: the file is not valid JSON: a comma is missing at line 2",
    ),
    (
        "a.csv",
        HEADER + '"[1,\n2]",1\n[1,2],2\n',
        "row 4: the row has 3 cells and the header names 2",
    ),
    ("a.csv", HEADER + '"[1, 2],1\n[3],2\n', "row 2: a quote opens a cell and none closes it"),
    ("a.csv", "question,answer\nq,a\n", 'row 1: the columns ("question", "answer") make no'),
    ("a.csv", "kind,body\ntext,a\ncode,b\n", 'row 1: the columns ("kind", "body") make no'),
    ("a.tsv", "completion\nHello, you\n", 'row 1: the columns ("completion") make no'),
    ("a.csv", "text,Text\na,b\n", 'two columns are named "text"'),
    ("a.csv", "prompt,completion\nq,\n", "row 2: completion is missing"),
    ("a.jsonl.gz", gzip.compress(GOOD.encode())[:-9], "a.jsonl.gz: the file is damaged or cut"),
    ("a.jsonl.zst", zstd(GOOD.encode())[:-4], "a.jsonl.zst: the file is damaged or cut"),
    ("a.parquet", parquet()[:-20], "a.parquet: the file is damaged or cut"),
    ("a.arrow", SAVED_FORMS["stream.arrow"][:-40], "a.arrow: the file is damaged or cut"),
    ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "a Git LFS pointer"),
    ("a.xlsx", b"PK\x03\x04", "save the sheet as CSV"),
]


@pytest.mark.parametrize(("name", "content", "cause"), UNREADABLE, ids=[u[2] for u in UNREADABLE])
def test_unreadable_file_is_refused_with_the_cause(stage, name, content, cause):
    assert cause in stage(stage.write(name, content)).refusal


def test_rows_past_the_limits_are_dropped_and_their_neighbours_kept(stage):
    deep = ['{"text": "a", "x": ' + "[" * depth + "]" * depth + "}\n" for depth in (64, 10**5)]
    huge = json.dumps({"text": "a" * 9 * 2**20}) + "\n"
    path = stage.write("a.jsonl", "".join([GOOD, *deep, huge, GOOD]))
    result = stage(path, bad_rows="BAD_ROWS_DROP")
    assert result.summary["rows_kept"] == "2"
    assert [example.partition(" row ")[2] for example in result.notes["bad_row"]["examples"]] == [
        "2: the row is nested deeper than the limit of 64 levels",
        "3: the row is nested deeper than the limit of 64 levels",
        "4: the row is larger than the limit of 8 MiB",
    ]


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.json", lambda text: json.dumps([{"text": text}])),
        ("a.csv", lambda text: f"text\n{text}\n"),
        ("a.parquet", lambda text: parquet(pyarrow.table({"text": [text]}))),
    ],
)
def test_size_limit_holds_in_every_format(stage, name, write):
    assert "limit of 8 MiB" in stage(stage.write(name, write("a" * 12 * 2**20))).refusal


def test_first_bad_row_is_the_one_named(stage):
    path = stage.write("a.json", f'[{GOOD}, {{"input_ids": 1}}, ' + f"{GOOD}," * 2000 + "oops]")
    assert "a.json row 2: input_ids must be a list" in stage(path).refusal
