"""Model folders with no weights: real chat templates over small tokenizers."""

import importlib.util
import json
import re
from functools import cache
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

QUICKSTART_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB_SIZE = 2048
_TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
_QWEN_TAGS = [f"<{s}{n}>" for n in ("think", "tool_call", "tool_response") for s in ("", "/")]
_LLAMA_TOKENS = (
    *("<|begin_of_text|>", "<|end_of_text|>", "<|start_header_id|>", "<|end_header_id|>"),
    *("<|eot_id|>", "<|eom_id|>", "<|python_tag|>"),
)
_TAG = re.compile(r"<[|\uff5c][^\s<>]+>|<\w+\|>|<(?:start|end)_of_\w+>")
TRL_TEMPLATES = sorted(path.stem for path in _TEMPLATES.glob("*.jinja"))
_LLAMA_2_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'user' %}"
    "{{ bos_token + '[INST] ' + m.content.strip() + ' [/INST]' }}"
    "{% else %}{{ ' ' + m.content.strip() + ' ' + eos_token }}{% endif %}{% endfor %}"
)


def template_path(name):
    return _TEMPLATES / f"{name}.jinja"


def _corpus():
    return [template_path(name).read_text() for name in ("qwen3_6", "llama3_1")] + ["a\n\nb"] * 99


@cache
def _trained_bytes():
    tokenizer = Tokenizer(models.BPE())
    # Trained without splitting newlines, so that it has tokens that straddle a header's end.
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(" ", "merged_with_next"),
            pre_tokenizers.Digits(),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=900, initial_alphabet=alphabet, max_token_length=6, show_progress=False
    )
    tokenizer.train_from_iterator(_corpus(), trainer)
    return tokenizer.to_str()


def _byte_level(special):
    tokenizer = Tokenizer.from_str(_trained_bytes())
    tokenizer.add_special_tokens(list(special))
    return tokenizer


def _qwen():
    tokenizer = _byte_level(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens(_QWEN_TAGS)
    # As in a base model, the EOS is not the end of a turn. It is also the pad token.
    named = {"eos_token": "<|endoftext|>", "pad_token": "<|endoftext|>"}
    return tokenizer, {"tokenizer_class": "Qwen2Tokenizer", **named}


def _llama_3():
    tokenizer = _byte_level(_LLAMA_TOKENS)
    bos = _LLAMA_TOKENS[0]
    tokenizer.post_processor = processors.TemplateProcessing(
        f"{bos} $A", special_tokens=[(bos, tokenizer.token_to_id(bos))]
    )
    named = {"bos_token": bos, "eos_token": "<|eot_id|>", "pad_token": "<|eot_id|>"}
    return tokenizer, {"tokenizer_class": "PreTrainedTokenizerFast", **named}


def _llama_2():
    tokenizer = Tokenizer(models.BPE(byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Replace("▁", " ")
    trainer = trainers.BpeTrainer(
        vocab_size=500, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False
    )
    tokenizer.train_from_iterator(_corpus(), trainer)
    named = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return tokenizer, {"tokenizer_class": "LlamaTokenizer", **named}


def _any_family(template):
    """Has a token for each tag that the template spells."""
    tags = sorted(set(_TAG.findall(template_path(template).read_text())))
    tokenizer = _byte_level(["<bos>", "<eos>", *(tag for tag in tags if tag not in _QWEN_TAGS)])
    tokenizer.add_tokens(_QWEN_TAGS)
    named = {"bos_token": "<bos>", "eos_token": "<eos>"}
    return tokenizer, {"tokenizer_class": "PreTrainedTokenizerFast", **named}


def write_model(folder, template):
    """`template` names one of trl's templates, or is llama2."""
    families = {"llama2": _llama_2, "llama3": _llama_3, "qwen2": _qwen, "qwen3": _qwen}
    known = (build for name, build in families.items() if template.startswith(name))
    build = next(known, lambda: _any_family(template))
    tokenizer, tokenizer_config = build()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "model_type": "qwen3" if build is _qwen else "llama",
        "vocab_size": VOCAB_SIZE,
        "eos_token_id": tokenizer.token_to_id(tokenizer_config["eos_token"]),
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    text = _LLAMA_2_TEMPLATE if build is _llama_2 else template_path(template).read_text()
    (folder / "chat_template.jinja").write_text(text)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
