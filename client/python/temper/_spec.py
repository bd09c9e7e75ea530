"""Builds a JobSpec from a job file, or from a dictionary of its shape."""

import difflib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from google.protobuf import json_format
from google.protobuf.message import Message

from temper.errors import InvalidArgument
from temper.v1.spec_pb2 import JobSpec

Spec = JobSpec | Mapping[str, Any] | str | os.PathLike[str]


def _unknown(path: str, name: str, names: list[str]) -> InvalidArgument:
    nearest = difflib.get_close_matches(name, names, n=1)
    advice = f"did you mean {path}{nearest[0]}?" if nearest else f"use one of {', '.join(names)}"
    return InvalidArgument(f"{path}{name} is unknown; {advice}", path + name)


def _enum_name(path: str, value: object, names: list[str]) -> str:
    prefix = names[0].removesuffix("UNSPECIFIED")
    for name in (str(value).upper(), prefix + str(value).upper()):
        if name in names:
            return name
    short = ", ".join(name.removeprefix(prefix).lower() for name in names[1:])
    raise InvalidArgument(f"{path} is {value!r}; use one of {short}", path)


def _plain(value: object) -> object:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _fill(message: Message, values: Mapping[str, Any], path: str) -> None:
    fields = message.DESCRIPTOR.fields_by_name
    for name, given in values.items():
        if name not in fields:
            raise _unknown(path, str(name), list(fields))
        field, value = fields[name], _plain(given)
        if value is None:
            continue
        kind = field.message_type
        if kind and kind.file is message.DESCRIPTOR.file and not kind.GetOptions().map_entry:
            for item in value if field.is_repeated and isinstance(value, list) else [value]:
                if not isinstance(item, Mapping):
                    raise InvalidArgument(f"{path}{name} must be a dictionary", path + name)
                section = getattr(message, name)
                section = section.add() if field.is_repeated else section
                section.SetInParent()
                _fill(section, item, f"{path}{name}.")
            continue
        if field.enum_type and not isinstance(value, int):
            value = _enum_name(path + name, value, list(field.enum_type.values_by_name))
        if field.is_repeated and isinstance(value, str):
            value = [value]
        try:
            json_format.ParseDict({name: value}, message)
        except json_format.ParseError as error:
            raise InvalidArgument(f"{path}{name} is {given!r}: {error}", path + name) from None


def folder_of(job: Spec) -> Path:
    """Where the job's relative paths start."""
    if isinstance(job, str | os.PathLike):
        return Path(job).expanduser().absolute().parent.resolve()
    return Path()


def to_spec(job: Spec) -> JobSpec:
    """Always a new message, for the caller to change."""
    spec = JobSpec()
    if isinstance(job, JobSpec):
        spec.CopyFrom(job)
    elif isinstance(job, Mapping):
        _fill(spec, job, "")
    elif isinstance(job, str | os.PathLike):
        # A program that was installed without PyYAML, and gives no files, keeps working.
        from temper._job_file import read_job_file

        _fill(spec, read_job_file(Path(job).expanduser()), "")
    else:
        raise TypeError(f"a job is a file, a dictionary or a JobSpec, not {type(job).__name__}")
    return spec
