"""Other vendors' and trainers' rows give the tokens of the same chat in OpenAI's form."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from tests.prepare.stage import assistant, call, chat

END = "<|im_end|>"
SYSTEM = {"role": "system", "content": "Be brief."}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
ABOUT = {"name": "rain", "description": "Rainfall."}
ARGUMENTS, RESULT = {"city": "Oslo"}, {"mm": 4}
TOOLS = [{"type": "function", "function": ABOUT | {"parameters": SCHEMA}}]
CALLED = json.dumps({"name": "rain", "arguments": ARGUMENTS})


def turns(key, *contents, roles=("user", "assistant")):
    return [{"role": roles[at % 2], key: content} for at, content in enumerate(contents)]


def with_call(tool_call, result=None):
    answered = {"role": "tool", "content": result or json.dumps(RESULT)}
    calling = assistant(None, reasoning="Look.", tool_calls=[tool_call])
    return chat("Rain?", calling, answered, "Yes.", tools=TOOLS, system="Be brief.")


def gemini(system_key, declarations_key, call_key, response_key):
    schema = {"type": "OBJECT", "properties": {"city": {"type": "STRING"}}}
    return {
        system_key: {"parts": [{"text": "Be brief."}]},
        "tools": [{declarations_key: [ABOUT | {"parameters": schema}]}],
        "contents": turns(
            "parts",
            [{"text": "Rain?"}],
            [{"text": "Look.", "thought": True}, {call_key: {"name": "rain", "args": ARGUMENTS}}],
            [{response_key: {"name": "rain", "response": RESULT}}],
            [{"text": "Ye", "partMetadata": {"n": 1}}, {"text": "s."}],
            roles=("user", "model"),
        ),
    }


WITH_TOOLS = {
    "openai": with_call(call("rain", ARGUMENTS)),
    "arguments as input": with_call({"type": "tool_use", "name": "rain", "input": ARGUMENTS}),
    "wrapped result": with_call(
        call("rain", ARGUMENTS), f"<tool_response>\n{json.dumps(RESULT)}\n</tool_response>\n"
    ),
    "hermes": chat(
        "Rain?",
        f"<think>\nLook.\n</think>\n\n<tool_call>\n{CALLED}\n</tool_call>",
        {"role": "tool", "content": RESULT},
        "Yes.",
        tools=TOOLS,
        system="Be brief.",
    ),
    "anthropic": {
        "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
        "tools": [ABOUT | {"input_schema": SCHEMA}],
        "messages": turns(
            "content",
            "Rain?",
            [
                {"type": "thinking", "thinking": "Look.", "signature": "x"},
                {"type": "tool_use", "id": "1", "name": "rain", "input": ARGUMENTS},
            ],
            [{"type": "tool_result", "content": [{"type": "text", "text": json.dumps(RESULT)}]}],
            [{"type": "text", "text": "Yes."}],
        ),
    },
    "bedrock": {
        "system": [{"text": "Be brief."}],
        "toolConfig": {"tools": [{"toolSpec": ABOUT | {"inputSchema": {"json": SCHEMA}}}]},
        "messages": turns(
            "content",
            [{"text": "Rain?"}],
            [
                {"reasoningContent": {"reasoningText": {"text": "Look."}}},
                {"toolUse": {"toolUseId": "1", "name": "rain", "input": ARGUMENTS}},
            ],
            [{"toolResult": {"toolUseId": "1", "content": [{"json": RESULT}]}}],
            [{"text": "Yes."}],
        ),
    },
    "gemini": gemini(
        "systemInstruction", "functionDeclarations", "functionCall", "functionResponse"
    ),
    "gemini in snake case": gemini(
        "system_instruction", "function_declarations", "function_call", "function_response"
    ),
    "llamafactory": {
        "tools": json.dumps(TOOLS),
        "messages": [
            {"role": role, "content": [{"type": kind, "value": value} for kind, value in parts]}
            for role, *parts in [
                ("system", ("text", "Be brief.")),
                ("user", ("text", "Rain?")),
                ("assistant", ("reasoning", "Look."), ("tool_call", CALLED)),
                ("tool", ("text", json.dumps(RESULT))),
                ("assistant", ("text", "Yes.")),
            ]
        ],
    },
}


def by_file(result):
    found = {}
    for example in result.all("example"):
        tokens = example["input_ids"], example["labels"]
        found.setdefault(example["file"].rpartition("/")[2].split(".")[0], []).append(tokens)
    return found


def assert_all_alike(stage, files, **options):
    """`files` holds each file's content by its name."""
    paths = [stage.write(name, content) for name, content in files.items()]
    result = stage(*paths, top={"preview": {}}, **options)
    found = by_file(result)
    assert found == {path.name.split(".")[0]: found[paths[0].stem] for path in paths}
    return result


@pytest.mark.parametrize("template", ["qwen3", "qwen3_8"])
def test_every_dialect_of_a_chat_with_tools(stage, model_with, template):
    files = {f"{name}.jsonl": [row] for name, row in WITH_TOOLS.items()}
    for name in ("bedrock", "gemini"):
        path = stage.folder / "table"
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([WITH_TOOLS[name]]), path)
        files[f"{name} in a table.parquet"] = path.read_bytes()
    result = assert_all_alike(stage, files, model=model_with(template))
    text = "".join(span["text"] for span in result.all("example")[0]["spans"])
    assert text.count("<tool_response>\n") == 1
    assert all(part in text for part in ("Be brief.", "Look.", "Oslo", json.dumps(TOOLS[0])))
    assert result.warnings == ""


def test_every_way_to_hold_the_rows_of_a_file(stage):
    rows = [chat("q", "a"), chat("r", "b")]
    lists = [row["messages"] for row in rows]
    files = {
        "clean.jsonl": rows,
        "wrapped.json": json.dumps({"version": {"major": 1}, "data": rows, "count": 2}),
        "indented.json": json.dumps({"train": rows, "test": [chat("x", "y")]}, indent=2),
        "long.json": json.dumps({"examples": [rows[0], rows[1] | {"pad": " " * 2**21}]}),
        "lines.jsonl": lists,
        "lists.json": json.dumps(lists),
        "wrapped lists.json": json.dumps({"conversations": lists}),
        "one after another.json": "\n".join(json.dumps(each, indent=1) for each in lists),
        "own data column.jsonl": [{"data": [{"text": "x"}], **row} for row in rows],
        "by key.jsonl": [
            {"messages": {"role": ["user", "assistant"], "content": list(pair)}}
            for pair in ("qa", "rb")
        ],
    }
    assert 'skipped the list "test"' in assert_all_alike(stage, files).warnings


def test_prompt_that_is_already_formatted_is_not_formatted_again(stage):
    chatml = f"<|im_start|>system\nBe brief.{END}\n<|im_start|>user\nq{END}\n"
    opened = chatml + "<|im_start|>assistant\n"
    llama = "<|begin_of_text|>" + "<|eot_id|>".join(
        f"<|start_header_id|>{role}<|end_header_id|>\n\n{text}"
        for role, text in [("system", "Be brief."), ("user", "q"), ("assistant", "")]
    )
    rows = {
        "clean": chat("q", "a", system="Be brief."),
        "open": {"prompt": opened, "completion": f"a{END}\n"},
        "closed": {"instruction": chatml, "output": f"<|im_start|>assistant\na{END}"},
        "thought": {"prompt": f"{opened}<think>\n\n</think>\n\n", "completion": "a"},
        "another model's": {"prompt": llama, "completion": "a<|eot_id|>"},
        "ended": chat("q", "a" + END, system="Be brief."),
        "repeated": {"prompt": "q", "completion": [SYSTEM, *chat("q", "a")["messages"]]},
    }
    result = assert_all_alike(stage, {f"{name}.jsonl": [row] for name, row in rows.items()})
    assert result.notes["already_formatted"]["rows"] == "4"
    forged = stage([chat(opened, "a")])
    assert forged.texts[0].startswith(f"<|im_start|>user\n{opened}")
    assert "is formatted twice" in forged.warnings


def test_records_that_have_a_text_are_an_answer_in_json(stage):
    entities = [{"text": "Oslo", "label": "city"}, {"text": "May", "label": "month"}]
    assert stage([{"prompt": "q", "completion": entities}]).targets == [
        [json.dumps(entities) + END]
    ]


def test_what_would_be_garbled_is_refused(stage):
    rows = {
        "output is a list of 2 texts": {"instruction": "q", "output": ["a", "b"]},
        "prompt is a list of 2 texts": {"prompt": ["q", "r"], "completion": ["a", "b"]},
        'has "inputs" and no "arguments"': with_call({"name": "rain", "inputs": ARGUMENTS}),
        "would be formatted twice": {"prompt": "<s>[INST] q [/INST]", "completion": "a"},
        'not text: "filedata"': {"contents": turns("parts", [{"fileData": {}}], [{"text": "a"}])},
    }
    note = stage([*rows.values(), chat("q", "a")], bad_rows="drop").notes["bad_row"]
    assert [cause in found for cause, found in zip(rows, note["examples"], strict=True)] == [
        True
    ] * len(rows)


def test_text_file_is_one_document_and_loses_nothing(stage):
    prose = "[Spring]\ntext\n" + "The beans came up, all of them.\n\n" * 70_000
    stage.write("notes/README.txt", "About these notes")
    stage.write("notes/garden.txt", prose.replace("\n", "\r\n").encode("utf-16"))
    result = stage(stage.folder / "notes")
    assert max(len(ids) for ids, _ in result.examples) == 8192
    text = "".join(result.texts).replace("<|endoftext|>", "\n\n")
    assert text == prose
