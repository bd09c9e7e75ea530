"""Hermes' function calling, whose texts hold the tags that a template would write itself."""

import re
from dataclasses import replace

from prepare.messages import Message
from prepare.rows import Chat
from prepare.tools import read_tool_calls
from prepare.version import Version

_RESULT, _CALL = "<tool_response>", "<tool_call>"
_RESULTS = re.compile(r"<tool_response>\n?(.*?)\n?</tool_response>\s*", re.DOTALL)
_CALLS = re.compile(r"<tool_call>\s*(\{.*?\})\s*</tool_call>\s*", re.DOTALL)


def untag(chat: Chat, template_text: str, notes: dict[str, str]) -> None:
    """Leaves each tag to the template, so that none is written twice or in another form."""
    system = chat.messages[0].content if chat.messages[0].role == "system" else ""
    names = (tool["function"]["name"] for tool in chat.tools)
    if chat.tools and "<tools>" in system and all(name in system for name in names):
        chat.tools = []
        notes["tools_listed_once"] = "its system message lists the tools already"
    messages = []
    for message in chat.messages:
        text = message.content
        if message.role == "tool" and _RESULT in text and _RESULT in template_text:
            results = _all_of(_RESULTS, text.lstrip())
            messages += [replace(message, content=result) for result in results or [text]]
        elif message.role == "assistant" and chat.tools and _CALL in text:
            messages.append(_with_calls(message))
        else:
            messages.append(message)
    chat.messages = messages


def _with_calls(message: Message) -> Message:
    at = message.content.find(_CALL, max(message.content.rfind("</think>"), 0))
    if at < 0 or message.tool_calls or not (calls := _all_of(_CALLS, message.content[at:])):
        return message
    read = read_tool_calls(calls, "an answer", Version.V2)
    return replace(message, content=message.content[:at].rstrip(), tool_calls=read)


def _all_of(pattern: re.Pattern[str], text: str) -> list[str]:
    """What each match holds, if the text is nothing but matches."""
    found, at = [], 0
    while match := pattern.match(text, at):
        found.append(match[1])
        at = match.end()
    return found if at == len(text) else []
