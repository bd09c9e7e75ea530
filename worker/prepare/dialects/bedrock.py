"""Amazon Bedrock's Converse API."""

import json
from typing import Any

from prepare.dialects.parts import Call, Part, Reasoning, Result, Text
from prepare.errors import BadRow
from prepare.values import as_text, fields_of, structured

COLUMNS = ("toolconfig", "schemaversion")


def read_columns(fields: dict[str, Any]) -> dict[str, Any]:
    config = structured(fields.get("toolconfig"), "toolConfig")
    return {"tools": fields_of(config, "toolConfig").get("tools")} if config else {}


def read_part(part: dict[str, Any]) -> Part | None:
    if part.get("tooluse"):
        use = fields_of(part["tooluse"], "toolUse")
        return Call({"id": use.pop("tooluseid", None)} | use)
    if part.get("toolresult"):
        result = fields_of(part["toolresult"], "toolResult")
        blocks = result.get("content") or []
        text = "".join(map(_result_text, blocks)) if isinstance(blocks, list) else blocks
        return Result(text, result.get("tooluseid"))
    if part.get("reasoningcontent"):
        content = fields_of(part["reasoningcontent"], "reasoningContent")
        return Reasoning(fields_of(content.get("reasoningtext"), "reasoningText").get("text"))
    return Text("") if part.get("cachepoint") else None


def _result_text(value: Any) -> str:
    block = fields_of(value, "a block of toolResult")
    if block.get("json") is not None:
        return json.dumps(block["json"], ensure_ascii=False, default=str)
    if block.get("text") is None:
        raise BadRow("toolResult has a part that is not text")
    return as_text(block["text"], "a block of toolResult")


def read_tool(tool: dict[str, Any]) -> list[Any] | None:
    spec = tool.get("toolSpec", tool)
    if not isinstance(spec, dict) or "inputSchema" not in spec:
        return None if spec is tool else [spec]
    schema = spec["inputSchema"]
    described = {key: spec[key] for key in ("name", "description") if key in spec}
    # The Model Context Protocol has the same key, without the wrapper.
    is_wrapped = isinstance(schema, dict) and "json" in schema
    return [described | {"parameters": schema["json"] if is_wrapped else schema}]
