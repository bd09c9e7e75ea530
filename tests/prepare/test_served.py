"""The tokens before each target are those that the exported template gives when serving."""

import json
import random
from itertools import groupby

import pytest
from transformers import AutoTokenizer

from tests.prepare.small_models import TRL_TEMPLATES, template_path
from tests.prepare.stage import assistant, call, chat

END = "<|im_end|>"
WORDS = ["the", "assistant", "user\n", "42", " 7", "é", "日本語", "🙂", "\n", "\n\n", "  ", '"']
SCHEMA = {"type": "object", "properties": {"x": {"type": "string", "description": "What."}}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "find", "description": "Finds.", "parameters": SCHEMA},
    }
]
CHATS = 10
THREE_TURNS = chat("q1", "a1", "q2", "a2", "q3", "a3")


def generate_chats(seed, thinks, has_tools):
    """Each answer, reasoning and call holds a number that nothing else does."""
    rng, numbers = random.Random(seed), iter(range(100_000, 999_999))

    def text():
        words = [*rng.choices(WORDS, k=rng.randint(0, 3)), f"#{next(numbers)}"]
        rng.shuffle(words)
        return "".join(words)

    def answer(content, **fields):
        if thinks and rng.random() < 0.7:
            fields |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), text())
        return assistant(content, **fields)

    for _ in range(CHATS):
        tools = has_tools and rng.random() < 0.4
        messages = [{"role": "system", "content": text()}] * (rng.random() < 0.3)
        for _ in range(rng.choice([1, 2, 2, 3, 5])):
            messages.append({"role": "user", "content": text()})
            for _ in range(rng.randint(0, 2) if tools else 0):
                called = call("find", {"x": f"#{next(numbers)}"}) | {"id": "abcdefghi"}
                result = {"role": "tool", "tool_call_id": "abcdefghi", "content": text()}
                messages += [answer("", tool_calls=[called]), result]
            messages.append(answer(text(), **({"weight": 0} if rng.random() < 0.15 else {})))
        if not thinks or any("thinking" in message for message in messages):
            yield {"messages": messages, **({"tools": TOOLS} if tools else {})}


def number_in(text):
    return text[text.index("#") :][:7]


def as_sent(message, template):
    """What a client of this template sends."""
    if template.startswith(("idefics", "llava")):
        return message | {"content": [{"type": "text", "text": message["content"]}]}
    if template in ("deepseek_r1_distill", "deepseekv3") and "tool_calls" in message:
        (called,) = message["tool_calls"]
        calls = [call("find", json.dumps(called["function"]["arguments"]))]
        return message | {"tool_calls": calls, "content": None if "r1" in template else ""}
    if template == "deepseek_r1_distill_training" and "tool_calls" in message:
        return message | {"content": None}
    return message


def targets_with_prompts(result):
    for ids, labels in result.examples:
        end = 0
        for is_target, run in groupby(label != -100 for label in labels):
            start, end = end, end + len(list(run))
            if is_target:
                yield ids[:start], result.decode(ids[start:end])


def assert_as_served(result, rows, tokenizer, template=""):
    exported = (result.overlay / "chat_template.jinja").read_text()
    runs = list(targets_with_prompts(result))
    trained = 0
    for row in rows:
        sent = [as_sent(message, template) for message in row["messages"]]
        for at, message in enumerate(row["messages"]):
            if message["role"] != "assistant":
                continue
            number = number_in(message["content"] or str(message["tool_calls"]))
            found = [(prompt, target) for prompt, target in runs if number in target]
            if message.get("weight") == 0:
                assert not found
                continue
            trained += 1
            served = tokenizer.apply_chat_template(
                sent[:at], row.get("tools"), chat_template=exported, add_generation_prompt=True
            )["input_ids"]
            ((prompt, target),) = found
            assert prompt == served, (tokenizer.decode(prompt), tokenizer.decode(served))
            if "thinking" in message and "reasoning_omitted" not in result.notes:
                assert number_in(message["thinking"]) in target
    assert len(runs) == trained


def accepts(tokenizer, row, template):
    """Whether the template takes the chat, and prints its questions and its system message."""
    try:
        sent = [as_sent(message, template) for message in row["messages"]]
        text = tokenizer.apply_chat_template(sent, row.get("tools"), tokenize=False)
    except Exception:
        return False
    shown = (m for m in row["messages"] if m["role"] != "assistant")
    return all(number_in(message["content"]) in text for message in shown)


@pytest.mark.parametrize("template", TRL_TEMPLATES)
def test_every_answer_follows_the_tokens_that_serving_gives_it(stage, model_with, template):
    model, source = model_with(template), template_path(template).read_text()
    tokenizer = AutoTokenizer.from_pretrained(model)
    for thinks in (False, True) if "think" in source else (False,):
        chats = generate_chats(f"{template}{thinks}", thinks, "tool_calls" in source)
        rows = [row for row in chats if accepts(tokenizer, row, template)]
        assert len(rows) > 2
        result = stage(rows, model=model)
        assert_as_served(result, rows, tokenizer, template)
        assert not ("</think>" in source and "reasoning_omitted" in result.notes)


def test_template_that_obeys_a_word_in_a_question_is_checked_on_that_row(stage):
    text = template_path("qwen2_5").read_text() + (
        "{% if add_generation_prompt and '/brief' in messages[-1].content %}In short:{% endif %}"
    )
    rows = [chat("q", "#000001", "q", "#000002"), chat("q /brief", "#000003", "q", "#000004")]
    result = stage(rows, template=stage.write("t.jinja", text))
    assert_as_served(result, rows, AutoTokenizer.from_pretrained(stage.model))
    assert len(result.examples) == 3


def test_a_switch_keeps_turns_together_and_the_export_keeps_the_switch(stage, model_with):
    result = stage([THREE_TURNS], model=model_with("qwen3_6"))
    assert result.targets == [[f"a{turn}{END}" for turn in (1, 2, 3)]]
    assert result.inputs["template_args"] == {"enable_thinking": False, "preserve_thinking": True}
    assert result.warnings == ""
    tokenizer = AutoTokenizer.from_pretrained(result.export(stage.folder / "out"))
    options = {"add_generation_prompt": True, "tokenize": False, "enable_thinking": True}
    prompt = tokenizer.apply_chat_template(THREE_TURNS["messages"][:1], **options)
    assert prompt.endswith("assistant\n<think>\n")


def test_the_cost_of_turns_apart_is_shown_and_can_be_declined(stage, model_with):
    model = model_with("qwen3_5_nothink")
    apart, together = (stage([THREE_TURNS], model=model, turns=t) for t in ("served", "together"))
    assert (apart.summary["examples"], together.summary["examples"]) == ("3", "1")
    tokens, least = int(apart.summary["tokens"]), int(together.summary["tokens"])
    assert f"{tokens - least} of the {tokens} tokens repeat earlier turns" in apart.warnings
    assert "data.turns: together, answers in 1 chat follow other" in together.warnings


def test_the_jobs_arguments_become_the_exports_defaults_and_stay_text(stage):
    args = {"motto": '"}} {{ 7 * 7 }} %}\\\n\u00e9', "more": {"a": {"b": [None, True, 1.5]}}}
    text = "{{ motto }}{{ more | tojson }}" + template_path("qwen2_5").read_text()
    rows = [chat("q", "#000001")]
    result = stage(rows, template=stage.write("t.jinja", text), template_args=args)
    assert result.texts[0].startswith(args["motto"] + json.dumps(args["more"]))
    assert_as_served(result, rows, AutoTokenizer.from_pretrained(stage.model))


def test_reasoning_and_calls_that_r1s_template_would_lose_are_trained(stage, model_with):
    calling = assistant(None, tool_calls=[call("find", {"x": "y"})])
    rows = [chat("q", "<think>\nwhy\n</think>\n\na"), chat("q", calling)]
    reasoned, (called,) = stage(rows, model=model_with("deepseek_r1_distill")).targets
    eos, calls_end = "<｜end▁of▁sentence｜>", "<｜tool▁calls▁end｜>"  # noqa: RUF001
    assert reasoned == [f"why\n</think>\n\na{eos}"]
    assert 'find\n```json\n{"x": "y"}\n```' in called
    assert called.endswith(calls_end + eos)


def test_template_that_insists_on_tools_is_used_with_them(stage):
    text = "{% for t in tools %}{{ t.function.name }}{% endfor %}"
    path = stage.write("t.jinja", text + template_path("qwen2_5").read_text())
    assert stage([chat("q", "a", tools=TOOLS)], template=path).targets == [["a" + END]]


def test_greeting_that_cannot_be_prompted_for_is_not_trained(stage, model_with):
    row = {"messages": [assistant("Hello"), *chat("q", "a")["messages"]]}
    result = stage([row], model=model_with("qwen3_5_nothink"))
    assert result.targets == [["a" + END]]
    assert "no prompt for message 1" in result.notes["answer_not_trained"]["examples"][0]


def test_endless_chat_is_rendered_no_further_than_max_length(stage):
    result = stage([chat(*["q", "a"] * 20_000)], max_length=64)
    assert 2 < len(result.examples) < 10
    assert "truncated" in result.notes
