"""Finds the text of the chat template."""

import json
from dataclasses import dataclass
from pathlib import Path

from prepare.builtin_templates import BUILTINS
from prepare.errors import JobError
from prepare.model import FIELD, Model
from prepare.request import Request

_MAX_BYTES = 2**20


@dataclass(frozen=True)
class TemplateSource:
    # As messages name it, and the job field to blame.
    name: str
    field: str
    text: str
    # Some models have a second template for chats with tools.
    text_for_tools: str = ""
    # What a built-in template needs of the tokenizer. The first ends a turn.
    special_tokens: tuple[str, ...] = ()


def find_template(request: Request, model: Model) -> TemplateSource | None:
    if builtin := BUILTINS.get(request.template):
        from prepare.tokenizer import begins_with_bos

        is_begun = request.template == "llama3" or begins_with_bos(model)
        text = "{{- bos_token or '' }}\n" * is_begun + builtin.text
        return TemplateSource(request.template, "data.template", text, "", builtin.special_tokens)
    if request.template:
        path = Path(request.template)
        request.access.check(path, "data.template")
        return TemplateSource(str(path), "data.template", _read(path, "data.template"))
    templates = _own_templates(model)
    if "default" not in templates:
        return None
    return TemplateSource(model.source, FIELD, templates["default"], templates.get("tool_use", ""))


def _own_templates(model: Model) -> dict[str, str]:
    files = {
        "default": model.folder / "chat_template.jinja",
        "tool_use": model.folder / "additional_chat_templates/tool_use.jinja",
    }
    if files["default"].exists():
        return {name: _read(path, FIELD) for name, path in files.items() if path.exists()}
    for name in ("tokenizer_config.json", "chat_template.json"):
        given = model.read_json(name).get("chat_template")
        if isinstance(given, list):
            return {entry["name"]: entry["template"] for entry in given}
        if given:
            return given if isinstance(given, dict) else {"default": given}
    return {}


def _read(path: Path, field: str) -> str:
    if not path.is_file():
        raise JobError(f"{path} is not a file; give chatml, llama3 or a Jinja file", field)
    if path.stat().st_size > _MAX_BYTES:
        raise JobError(f"{path} is larger than a template's limit of 1 MiB", field)
    try:
        data = path.read_bytes()
        # JSON's test for UTF-16 and byte-order marks suits any text that starts in ASCII.
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except (UnicodeError, PermissionError) as error:
        raise JobError(f"{path} cannot be read as text: {error}", field) from error
