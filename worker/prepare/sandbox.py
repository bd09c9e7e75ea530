"""Runs a chat template as transformers does, within limits on time and memory.

The limits are the process's own, so this must run on the main thread of a pool worker.
"""

import json
import os
import resource
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import cache
from types import FrameType
from typing import Any, ClassVar, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, meta, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from prepare.errors import BadRow
from prepare.pool import OVERTIME_SIGNAL
from prepare.values import MAX_ROW_CHARACTERS

# Processor time, so that a busy host refuses nothing that an idle one accepts.
MAX_SECONDS = 3
MAX_MEMORY_BYTES = 512 * 2**20
_MAX_OUTPUT_CHARACTERS = 2 * MAX_ROW_CHARACTERS
_DICT_ATTRIBUTES = frozenset(dir({}))
_SEARCHES = {"startswith", "endswith", "find", "rfind", "index", "count", "replace"}
_SEARCHES |= {"split", "rsplit", "partition", "rpartition"}
# Templates test for these as the keys of a message, a part or a tool, and not as words in a text.
_KEYS = {"role", "content", "text", "type", "image", "image_url", "video", "audio", "name", "id"}
_KEYS |= {"tool_calls", "tool_call_id", "function", "arguments", "parameters", "description"}
_KEYS |= {"reasoning_content", "reasoning", "thinking", "properties", "required", "items", "enum"}


class TemplateFault(Exception):
    """The template itself is at fault. The message continues "the chat template ..."."""


class _OutOfTime(BaseException):
    """Not an Exception, which Jinja swallows while it folds constants."""


class _GenerationTag(Extension):
    """Accepts {% generation %}. Masks do not depend on it."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _Environment(ImmutableSandboxedEnvironment):
    """Gives the sandbox's own answers sooner."""

    _safe: ClassVar[set[tuple[type, str]]] = set()

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        key = type(obj), attr
        if key not in self._safe and super().is_safe_attribute(obj, attr, value):
            self._safe.add(key)
        return key in self._safe


class SandboxedTemplate:
    def __init__(self, source: str, now: datetime) -> None:
        signal.signal(signal.SIGVTALRM, _interrupt)
        signal.signal(OVERTIME_SIGNAL, signal.SIG_DFL)
        environment = _Environment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_raise, strftime_now=now.strftime)
        try:
            with _limits():
                tree = environment.parse(source)
                self.keywords = _keywords(tree)
                # The names that a caller can set.
                self.variables = meta.find_undeclared_variables(tree)
                self._template = environment.from_string(tree)
        except TemplateSyntaxError as error:
            raise TemplateFault(f"is not valid Jinja at line {error.lineno}: {error}") from None
        except (RecursionError, SyntaxError):
            raise TemplateFault("is nested too deeply") from None

    def render(self, variables: dict[str, Any]) -> str:
        try:
            with _limits():
                text = self._template.render(variables)
        except TemplateFault:
            raise
        except SecurityError as error:
            raise TemplateFault(f"tries to leave its sandbox: {error}") from None
        except Exception as error:  # A template is a program, and can fail in any way.
            raise BadRow(f"the chat template refuses it: {str(error)[:300].rstrip('.')}") from None
        if len(text) > _MAX_OUTPUT_CHARACTERS:
            raise TemplateFault(f"wrote more than the limit of {_MAX_OUTPUT_CHARACTERS >> 20} MiB")
        return text


def _keywords(tree: nodes.Template) -> frozenset[str]:
    """In lower case, the texts that a template searches for, such as "/no_think"."""
    sought: list[nodes.Node] = []
    for test in tree.find_all(nodes.Compare):
        sought += [test.expr] if test.ops[0].op in ("in", "notin") else []
    for call in tree.find_all(nodes.Call):
        if isinstance(call.node, nodes.Getattr) and call.node.attr in _SEARCHES:
            sought += call.args[:1]
    for each in tree.find_all(nodes.Filter):
        sought += each.args[:1] if each.name == "replace" else []
    constants = (c for node in sought for c in [node, *node.find_all(nodes.Const)])
    texts = {c.value for c in constants if isinstance(c, nodes.Const) and isinstance(c.value, str)}
    return frozenset(text.lower() for text in texts - _KEYS if any(map(str.isalnum, text)))


@contextmanager
def _limits() -> Iterator[None]:
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    pages = int(os.pread(_open_memory_status(os.getpid()), 64, 0).split()[0])
    ceiling = pages * resource.getpagesize() + MAX_MEMORY_BYTES
    if soft != resource.RLIM_INFINITY:
        ceiling = min(ceiling, soft)
    try:
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, MAX_SECONDS)
            # One long call into C runs no Python handler, so a later signal ends the process.
            signal.setitimer(signal.ITIMER_PROF, 2 * MAX_SECONDS)
            resource.setrlimit(resource.RLIMIT_AS, (ceiling, hard))
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_AS, (soft, hard))
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            signal.setitimer(signal.ITIMER_PROF, 0)
    except _OutOfTime:
        raise TemplateFault(f"ran past its time limit of {MAX_SECONDS} s") from None
    except MemoryError:
        raise TemplateFault(f"passed its memory limit of {MAX_MEMORY_BYTES >> 20} MiB") from None


@cache
def _open_memory_status(pid: int) -> int:
    """Keyed by the process, so that a fork does not read its parent's."""
    return os.open("/proc/self/statm", os.O_RDONLY)


def _interrupt(_number: int, _frame: FrameType | None) -> None:
    raise _OutOfTime


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own filter, keeps the order of keys and escapes no HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
