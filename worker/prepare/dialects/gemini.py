"""Gemini's API and Vertex AI's tuning files, with keys in either of their spellings."""

from typing import Any

from prepare.dialects.parts import Call, Part, Reasoning, Result
from prepare.values import fields_of, first_of, structured

COLUMNS = ("contents", "systeminstruction", "system_instruction")
_TYPES = ("OBJECT", "ARRAY", "STRING", "NUMBER", "INTEGER", "BOOLEAN", "NULL")


def read_columns(fields: dict[str, Any]) -> dict[str, Any]:
    system = first_of(fields, *COLUMNS[1:])
    if isinstance(system, str) and system.lstrip().startswith("{"):
        system = structured(system, "systemInstruction")
    if isinstance(system, dict):
        system = _typed(fields_of(system, "systemInstruction").get("parts", system))
    return {"system": system}


def read_message(fields: dict[str, Any]) -> dict[str, Any]:
    # A lone question may have no role.
    role = first_of(fields, "role", "from") or "user"
    return fields | {"role": role, "content": _typed(fields["parts"])}


def _typed(parts: Any) -> list[Any]:
    """Without a type, a text that has other keys beside it would be taken for a record."""
    return [
        {"type": "text"} | part if isinstance(part, dict) and part.get("text") is not None else part
        for part in (parts if isinstance(parts, list) else [parts])
    ]


def read_part(part: dict[str, Any]) -> Part | None:
    if call := first_of(part, "functioncall", "function_call"):
        return Call(call)
    if given := first_of(part, "functionresponse", "function_response"):
        response = fields_of(given, "functionResponse")
        return Result(response.get("response"), response.get("id"), response.get("name"))
    return Reasoning(part.get("text")) if part.get("thought") is True else None


def read_tool(tool: dict[str, Any]) -> list[Any] | None:
    declared = first_of(tool, "functionDeclarations", "function_declarations")
    return _as_json_schema(declared) if isinstance(declared, list) else None


def _as_json_schema(value: Any) -> Any:
    if isinstance(value, list):
        return [_as_json_schema(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        "parameters" if key == "parametersJsonSchema" else key: (
            item.lower() if key == "type" and item in _TYPES else _as_json_schema(item)
        )
        for key, item in value.items()
    }
