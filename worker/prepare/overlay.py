"""The files that make the exported model prompt and stop as it was trained to."""

import hashlib
import json
from pathlib import Path
from typing import Any

from prepare.cache import ensure_entry
from prepare.encoder import Usage
from prepare.events import Events
from prepare.model import Model
from prepare.template_source import TemplateSource


def write_overlay(
    model: Model, template: TemplateSource | None, usage: Usage, cache_dir: Path, events: Events
) -> str:
    """Returns the overlay's folder, or "" if the model's own files will do."""
    files: dict[str, str] = {}
    if template and (usage.templated or template.field == "data.template"):
        files |= _template_files(model, template)
    if usage.stop_ids:
        files["generation_config.json"] = _as_json(_generation_config(model, usage.stop_ids))
    if not files:
        return ""
    contents = {name: text.encode() for name, text in files.items()}

    def is_intact(folder: Path) -> bool:
        return folder.is_dir() and {p.name: p.read_bytes() for p in folder.iterdir()} == contents

    def build(folder: Path) -> None:
        for name, content in contents.items():
            (folder / name).write_bytes(content)

    entry = cache_dir / "overlays" / hashlib.sha256(json.dumps(files).encode()).hexdigest()[:32]
    ensure_entry(entry, is_intact, build, events)
    return str(entry)


def _template_files(model: Model, template: TemplateSource) -> dict[str, str]:
    if template.text_for_tools:
        # The model's files hold both templates, and chat_template.jinja would hide the second.
        return {}
    files = {"chat_template.jinja": template.text}
    # Some loaders look here first.
    for name in ("tokenizer_config.json", "chat_template.json"):
        config = model.read_json(name)
        if config.get("chat_template", template.text) != template.text:
            files[name] = _as_json(config | {"chat_template": template.text})
    return files


def _generation_config(model: Model, stop_ids: set[int]) -> dict[str, Any]:
    config = model.read_json("generation_config.json") or {
        name: model.setting(name)
        for name in ("bos_token_id", "pad_token_id")
        if model.setting(name) is not None
    }
    # With this flag, transformers would rebuild the file's values from config.json.
    config.pop("_from_model_config", None)
    ids: list[int | None] = []
    for given in (config.get("eos_token_id"), model.setting("eos_token_id"), sorted(stop_ids)):
        ids += given if isinstance(given, list) else [given]
    return config | {"eos_token_id": [id_ for id_ in dict.fromkeys(ids) if id_ is not None]}


def _as_json(value: dict[str, Any]) -> str:
    return json.dumps(value, indent=2) + "\n"
