"""Which rows are trained and which evaluated: splits, copies, mixes and pieces."""

from collections import Counter

import pytest

from tests.prepare.stage import chat, read_shards


def rows(*numbers):
    return [{"input_ids": [0, number]} for number in numbers]


def numbers(result, part="train"):
    return [ids[1] for ids, _ in read_shards(result.inputs[part]["dir"])]


LAYOUTS = {
    "hub": [f"data/{split}-00000-of-00001.jsonl" for split in ("train", "validation", "test")],
    "files": ["my_training.jsonl", "dev.jsonl", "test-1.jsonl"],
    "folders": ["train/unit_test.jsonl", "val/a.jsonl", "test/a.jsonl"],
    "unnamed": ["chats.jsonl", "valid.jsonl", "eval.jsonl"],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_only_the_training_split_is_trained(stage, layout):
    for number, name in enumerate(LAYOUTS[layout], 1):
        stage.write(f"test/{name}", rows(number))
    folder = stage.folder / "test"
    result = stage(folder, folder / "**/*.jsonl", eval=[folder])
    assert (numbers(result), numbers(result, "eval")) == ([1, 1], [2])
    assert 'other splits ("test", "validation")' in result.warnings
    result = stage(folder, split="validation", eval_split="test")
    assert (numbers(result), numbers(result, "eval")) == ([2], [3])
    assert "sources" not in result.inputs["eval"]


def test_splits_with_names_of_their_own_must_be_chosen(stage):
    for number, split in enumerate(("train_sft", "train_gen", "test_sft"), 1):
        stage.write(f"d/{split}/data-00000-of-00001.jsonl", rows(number))
    folder = stage.write("d/dataset_dict.json", "{}").parent
    assert '"train_gen", "train_sft"; name one in data.split' in stage(folder).refusal
    assert 'did you mean "train_sft"' in stage(folder, split="train-sft").refusal
    assert numbers(stage(folder, split="train_sft")) == [1]
    assert 'has no splits, so none is "test"' in stage(rows(1), split="test").refusal
    assert 'has no split "test"' in stage(rows(1), eval_split="test").refusal


def test_copies_of_a_held_out_row_are_never_trained(stage):
    doubled = rows(*range(1, 41), *range(40, 0, -1))
    result = stage(doubled, eval_fraction=0.25, eval_seed=0, seed=1)
    trained, held_out = Counter(numbers(result)), Counter(numbers(result, "eval"))
    assert (len(trained), len(held_out), len(trained | held_out)) == (30, 10, 40)
    assert "identical to a held-out row are held out too: 10" in result.warnings
    assert numbers(stage(doubled, eval_fraction=0.25, seed=0)) == numbers(result)


def test_turns_of_one_chat_stay_on_one_side(stage):
    result = stage([chat("q", f"a{n}", "r", f"b{n}") for n in range(8)], eval_fraction=0.25)
    summary = result.inputs["eval"]["summary"]
    assert (summary["rows_kept"], summary["examples"], result.summary["examples"]) == (
        "2",
        "4",
        "12",
    )


def test_rows_that_are_both_trained_and_evaluated_are_counted(stage):
    result = stage(rows(1, 2, 3), eval=[stage.write("e.jsonl", rows(3, 4, 2, 2))])
    assert "2 of the 3 distinct evaluation rows are also in the training data" in result.warnings


def test_mix_repeats_samples_and_limits_each_dataset(stage):
    own = [{"ids": row["input_ids"]} for row in rows(*range(20, 30))]
    mix = [
        {"name": "twice", "files": [stage.write("a.jsonl", rows(1, 2, 3, 4))], "weight": 2.5},
        {"files": [stage.write("b.jsonl", own)], "weight": 0.3, "columns": {"input_ids": "ids"}},
        {"files": [stage.write("c.jsonl", [*rows(50, 51), {"broken": 1}])], "max_rows": 2},
    ]
    result = stage(mix=mix)
    counts = Counter(numbers(result))
    assert sorted(counts[number] for number in (1, 2, 3, 4)) == [2, 2, 3, 3]
    assert [number for number in counts if number >= 50] == [50, 51]
    assert [(d["name"], d["rows_kept"], d["tokens"]) for d in result.summary["datasets"]] == [
        ("twice", "4", "20"),
        ("dataset 2", "3", "6"),
        ("dataset 3", "2", "4"),
    ]
    assert (result.summary["rows_read"], result.notes["not_sampled"]["rows"]) == ("16", "7")
    assert result.inputs["train"]["sources"] == [str(each["files"][0]) for each in mix]
    held = stage(mix=[mix[0] | {"weight": 3}], eval_fraction=0.25)
    assert (len(numbers(held)), len(numbers(held, "eval"))) == (9, 1)
    assert not set(numbers(held)) & set(numbers(held, "eval"))


def test_long_text_is_cut_into_pieces_and_a_chat_is_not(stage):
    result = stage(
        [{"input_ids": list(range(1, 66))}, {"text": "7 " * 50}, chat("q", "7 " * 50)],
        max_length=32,
        too_long="TOO_LONG_SPLIT",
    )
    pieces = [ids for ids, _ in result.examples[:3]]
    assert pieces == [list(range(1, 33)), list(range(33, 64)), [64, 65]]
    assert "".join(result.texts[3:-1]) == "7 " * 50 + "<|endoftext|>"
    assert (result.notes["split"]["rows"], result.notes["truncated"]["rows"]) == ("2", "1")
