"""The tokenizer that is trained is the one that is exported, with the tokens that the job adds."""

import hashlib
import json

import pytest
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer

from tests.prepare.small_models import edit_json, template_path
from tests.prepare.stage import assistant, call, chat

LORA = {"lora": {}}
HINDI = "सुबह जल्दी पानी दीजिए।"


def size_of(model):
    return Tokenizer.from_file(str(model / "tokenizer.json")).get_vocab_size()


def test_new_tokens_are_trained_and_exported(stage, own_model):
    size = size_of(own_model)
    edit_json(own_model / "config.json", vocab_size=size)
    edit_json(own_model / "tokenizer_config.json", eos_token="<|im_end|>")
    row, asked = chat("Say <yes>", "<yes>!"), ["<yes>", "<no>", "<think>"]
    result = stage([row], job={"model": {"new_tokens": asked}})
    tokenizer = AutoTokenizer.from_pretrained(result.export(stage.folder / "out"))
    assert result.examples[0][0] == tokenizer.apply_chat_template(row["messages"])["input_ids"]
    assert result.examples[0][0].count(size) == 2
    assert result.inputs["trained_token_ids"] == sorted(tokenizer.convert_tokens_to_ids(asked))
    assert result.inputs["new_token_ids"] == [size, size + 1]
    assert result.inputs["vocabulary_size"] == size + 2
    assert result.warnings == 'model.new_tokens: the training data never has "<no>"'
    assert result.inputs["export_overlay_files"] == {
        path.name: hashlib.sha256(path.read_bytes()).hexdigest()
        for path in result.overlay.iterdir()
    }


@pytest.mark.parametrize(
    ("family", "name", "like", "start", "new"),
    [
        ("llama3", "chatml", "qwen3_instruct_2507", "<|begin_of_text|>", 2),
        ("qwen3", "chatml", "qwen3_instruct_2507", "", 0),
        ("qwen3", "llama3", "llama3", "", 3),
    ],
)
def test_built_in_template_brings_its_tokens(stage, model_with, family, name, like, start, new):
    row = chat("1", "2", "3", "4")
    row["messages"].insert(0, {"role": "system", "content": "s"})
    result = stage([row], model=model_with(family), template=name, job=LORA)
    tokenizer = AutoTokenizer.from_pretrained(result.export(stage.folder / "out"))
    options = {"chat_template": template_path(like).read_text(), "bos_token": "", "tokenize": False}
    assert result.texts == [start + tokenizer.apply_chat_template(row["messages"], **options)]
    assert result.examples[0][0] == tokenizer.apply_chat_template(row["messages"])["input_ids"]
    assert result.targets == [[answer + tokenizer.eos_token for answer in "24"]]
    assert tokenizer.eos_token_id in result.inputs["trained_token_ids"]
    assert len(result.inputs["new_token_ids"]) == new
    stops = json.loads((result.overlay / "generation_config.json").read_text())["eos_token_id"]
    assert tokenizer.eos_token_id in stops


def test_built_in_chatml_has_tools(stage):
    calling = assistant(None, tool_calls=[call("f", {"x": 1})])
    row = chat("q", calling, {"role": "tool", "content": "2"}, "a", tools=[{"name": "f"}])
    result = stage([row], template="chatml")
    called = '<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call>'
    assert result.targets == [[called + "<|im_end|>", "a<|im_end|>"]]
    assert '<tools>\n{"type": "function", "function": {"name": "f"}}\n</tools>' in result.texts[0]


def test_end_of_turn_is_trained_only_if_the_source_does_not_stop_at_it(stage, own_model):
    end = Tokenizer.from_file(str(own_model / "tokenizer.json")).token_to_id("<|im_end|>")
    base = stage([chat("q", "a")], job=LORA)
    assert end in base.inputs["trained_token_ids"]
    assert "<|im_end|>" in base.warnings
    stage.write("model/generation_config.json", json.dumps({"eos_token_id": [end]}))
    tuned = stage([chat("q", "a")], job=LORA)
    assert (tuned.inputs["trained_token_ids"], tuned.warnings) == ([], "")


def test_qwen3_5_keeps_combining_marks_with_their_letters(stage, own_model):
    tokenizer = Tokenizer(models.BPE())
    words = pre_tokenizers.Split(Regex(r" ?[\p{L}\p{M}]+|."), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(special_tokens=["<|endoftext|>"], show_progress=False)
    tokenizer.train_from_iterator([HINDI], trainer)
    tokenizer.save(str(own_model / "tokenizer.json"))
    edit_json(own_model / "config.json", model_type="qwen3_5_text")
    result, expected = stage([{"text": HINDI}]), tokenizer.encode(HINDI).ids
    assert len(expected) == 5
    assert result.examples[0][0] == [*expected, 0]
    exported = AutoTokenizer.from_pretrained(result.export(stage.folder / "out"))
    assert exported(HINDI)["input_ids"] == expected
