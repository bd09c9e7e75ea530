"""Template arguments, the sandbox, and the files that the export gets."""

import json
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from tests.prepare.small_models import edit_json, template_path
from tests.prepare.stage import assistant, chat

TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
ROWS = [chat("q", "a")]


def test_thinking_is_off_for_a_chat_with_no_reasoning(stage, model_with):
    rows = [
        chat("q", "a"),
        chat("q", assistant("a", reasoning="why")),
        chat("q", "a", chat_template_kwargs={"enable_thinking": True}),
    ]

    def asks_for_thought(result):
        return ["Reasoning effort is set" in text for text in result.texts]

    result = stage(rows, model=model_with("qwen3_8"))
    assert asks_for_thought(result) == [False, True, True]
    assert result.inputs["template_args"] == {}
    assert "choose one for each request when serving" in result.warnings
    result = stage(rows, model=model_with("qwen3_8"), template_args={"enable_thinking": True})
    assert asks_for_thought(result) == [True, True, True]
    assert result.inputs["template_args"] == {"enable_thinking": True}


def test_argument_that_the_template_never_reads_is_refused(stage):
    refusal = stage(ROWS, template_args={"enable_thinkin": False}).refusal
    assert refusal.startswith("data.template_args: ")
    assert 'never reads "enable_thinkin"; did you mean "enable_thinking"?' in refusal
    assert 'never reads "effort"; remove it' in stage(ROWS, template_args={"effort": 1}).refusal
    assert "must be true or false" in stage(ROWS, template_args={"enable_thinking": "no"}).refusal


def test_whole_numbers_reach_the_template_as_integers(stage):
    path = stage.write("t.jinja", "{{ budget }} {{ range(budget) | list }}" + TURNS)
    result = stage(ROWS, template=path, template_args={"budget": 2.0})
    assert result.texts[0].startswith("2 [0, 1]<|im_start|>")


def test_template_file_may_come_from_windows(stage):
    text = template_path("qwen3").read_text()
    path = stage.write("t.jinja", text.replace("\n", "\r\n").encode("utf-16"))
    assert stage(ROWS, template=path).examples == stage(ROWS).examples


def test_template_with_no_end_of_turn_token_is_warned_of(stage):
    path = stage.write(
        "t.jinja", "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    )
    result = stage([chat("assistant: 1", "2", "3", "4")], template=path)
    # It has no generation prompt either, so the model must write its own header.
    assert result.targets == [["assistant: 2", "assistant: 4"]]
    assert "no token to stop on" in result.inputs["warnings"][0]


def test_row_that_the_template_refuses_or_shortens_is_a_bad_row(stage, model_with):
    late = chat("q", "a", {"role": "system", "content": "s"}, "a")
    refusal = stage([late], model=model_with("qwen3_6")).refusal
    assert "row 1: the chat template refuses it: System message must be at" in refusal
    path = stage.write("t.jinja", TURNS.replace("messages", "messages if m.role != 'system'"))
    assert "leaves out the content of message 3" in stage([late], template=path).refusal


FAULTS = {
    "is not valid Jinja at line 2": "\n{% if %}",
    "tries to leave its sandbox": "{{ messages.__class__.__mro__ }}",
    "sandbox: access to attribute 'append'": "{{ messages.append(1) }}",
    "memory limit of 512 MiB": "{{ 'a' * 10**10 }}",
    "wrote more than the limit": "{{ messages[0].role * 10**7 }}",
    "time limit of 3 s": "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}"
    "{% endfor %}",
    # One comparison in C, of two trees that each have 2**60 leaves.
    "rows 1 to 1: the chat template ran past its time limit": "{% set n = namespace(a=[], b=[]) %}"
    "{% for _ in range(60) %}{% set n.a = [n.a, n.a] %}{% set n.b = [n.b, n.b] %}{% endfor %}"
    "{{ n.a == n.b }}",
}


@pytest.mark.parametrize("cause", FAULTS)
def test_faulty_template_fails_the_job_even_if_bad_rows_are_dropped(stage, cause):
    path = stage.write("t.jinja", FAULTS[cause] + TURNS)
    result = stage(ROWS, template=path, bad_rows="BAD_ROWS_DROP")
    assert cause in result.refusal
    assert result.events[-1]["failure"]["field"] == "data.template"


def test_export_stops_on_both_the_eos_and_the_end_of_turn(stage, own_model):
    tokenizer = Tokenizer.from_file(str(own_model / "tokenizer.json"))
    eos, end = map(tokenizer.token_to_id, ("<|endoftext|>", "<|im_end|>"))

    def generation_config():
        overlay = Path(stage(ROWS).inputs["export_overlay_dir"])
        return json.loads((overlay / "generation_config.json").read_text())

    assert generation_config() == {"eos_token_id": [eos, end]}
    stage.write("model/generation_config.json", json.dumps({"eos_token_id": eos, "top_k": 20}))
    assert generation_config() == {"eos_token_id": [eos, end], "top_k": 20}


def test_export_holds_only_the_template_that_was_trained(stage, own_model):
    edit_json(own_model / "tokenizer_config.json", chat_template="old")
    overlay = Path(stage(ROWS, template=stage.write("t.jinja", TURNS)).inputs["export_overlay_dir"])
    assert (overlay / "chat_template.jinja").read_text() == TURNS
    config = json.loads((overlay / "tokenizer_config.json").read_text())
    assert (config["chat_template"], config["eos_token"]) == (TURNS, "<|endoftext|>")
