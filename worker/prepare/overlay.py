"""The files that make the exported model prompt, tokenise and stop as it was trained to."""

import hashlib
import json
from pathlib import Path
from typing import Any

from prepare.cache import ensure_entry
from prepare.encoder import Encoder
from prepare.events import Events
from prepare.model import Model
from prepare.template_source import TemplateSource
from prepare.usage import Usage

_CONFIG = "tokenizer_config.json"
# Serving passes these with each request.
_PER_REQUEST = ("tools", "documents")


def write_overlay(
    encoder: Encoder, usage: Usage, cache_dir: Path, events: Events
) -> dict[str, Any]:
    """Returns PreparedInputs' fields for it, which are empty if the model's own files will do."""
    files = _files(encoder, usage)
    contents = {name: text.encode() for name, text in files.items()}

    def is_intact(folder: Path) -> bool:
        paths = (path for path in folder.rglob("*") if path.is_file())
        return {str(path.relative_to(folder)): path.read_bytes() for path in paths} == contents

    def build(folder: Path) -> None:
        for name, content in contents.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)

    entry = cache_dir / "overlays" / hashlib.sha256(json.dumps(files).encode()).hexdigest()[:32]
    if files:
        ensure_entry(entry, is_intact, build, events)
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}
    return {"export_overlay_dir": str(entry) if files else "", "export_overlay_files": hashes}


def _files(encoder: Encoder, usage: Usage) -> dict[str, str]:
    model, template = encoder.model, encoder.template
    files: dict[str, str] = {}
    # The changes to each of the model's JSON files.
    edits: dict[str, dict[str, Any]] = {_CONFIG: {}}
    if template and (usage.templated or template.field == "data.template"):
        defaults = usage.template_defaults() | encoder.options.template_args
        files |= _template_files(model, template, defaults if usage.templated else {}, edits)
    if encoder.adds_tokens:
        _add_tokens(encoder, files, edits)
    if usage.misnamed_tokenizer:
        # This class takes tokenizer.json as it is, in every version of transformers.
        edits[_CONFIG]["tokenizer_class"] = "PreTrainedTokenizerFast"
    for name, changes in edits.items():
        if (config := model.read_json(name)) | changes != config:
            files[name] = _as_json(config | changes)
    if usage.stop_ids:
        files["generation_config.json"] = _as_json(_generation_config(model, usage.stop_ids))
    return files


def _template_files(
    model: Model,
    template: TemplateSource,
    defaults: dict[str, Any],
    edits: dict[str, dict[str, Any]],
) -> dict[str, str]:
    # A template that begins with these lines still takes other values from its caller.
    preamble = "".join(
        f"{{% set {name} = {name} if {name} is defined else {_literal(value)} %}}\n"
        for name, value in defaults.items()
        if name not in _PER_REQUEST
    )
    text = preamble + template.text
    files = {"chat_template.jinja": text}
    listed: Any = text
    for_tools = "additional_chat_templates/tool_use.jinja"
    if template.text_for_tools:
        files[for_tools] = preamble + template.text_for_tools
        named = {"default": text, "tool_use": files[for_tools]}
        listed = [{"name": name, "template": each} for name, each in named.items()]
    elif (model.folder / for_tools).exists():
        # Else the model's own would still be chosen for chats with tools.
        files[for_tools] = text
    # Some loaders look here first.
    for name in (_CONFIG, "chat_template.json"):
        if "chat_template" in model.read_json(name):
            edits.setdefault(name, {})["chat_template"] = listed
    return files


def _literal(value: Any) -> str:
    """A JSON value as Jinja spells it."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_literal(k)}: {_literal(v)}" for k, v in value.items()) + " }"
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)


def _add_tokens(encoder: Encoder, files: dict[str, str], edits: dict[str, dict[str, Any]]) -> None:
    model, tokenizer = encoder.model, encoder.tokenizer
    if tokenizer.is_extended:
        added = [{"id": id_, **token} for id_, token in tokenizer.added_tokens.items()]
        whole = model.read_json("tokenizer.json") | {"added_tokens": added}
        files["tokenizer.json"] = json.dumps(whole, ensure_ascii=False)
        if "added_tokens_decoder" in model.read_json(_CONFIG):
            by_id = {str(id_): token for id_, token in tokenizer.added_tokens.items()}
            edits[_CONFIG]["added_tokens_decoder"] = by_id
    if encoder.template and encoder.template.special_tokens:
        # Many programs stop at the tokenizer's EOS, and read no generation config.
        eos = {"eos_token": encoder.template.special_tokens[0]}
        edits[_CONFIG] |= eos
        if model.read_json("special_tokens_map.json"):
            edits["special_tokens_map.json"] = eos


def _generation_config(model: Model, stop_ids: set[int]) -> dict[str, Any]:
    config = model.read_json("generation_config.json") or {
        name: model.setting(name)
        for name in ("bos_token_id", "pad_token_id")
        if model.setting(name) is not None
    }
    # With this flag, transformers would rebuild the file's values from config.json.
    config.pop("_from_model_config", None)
    return config | {"eos_token_id": list(dict.fromkeys([*model.stop_ids(), *sorted(stop_ids)]))}


def _as_json(value: dict[str, Any]) -> str:
    return json.dumps(value, indent=2) + "\n"
