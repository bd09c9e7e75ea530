"""A PrepareRequest, from protobuf JSON."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prepare.access import Access
from prepare.errors import HostError, JobError


@dataclass(frozen=True)
class RowOptions:
    """The job's fields that decide what becomes of a row."""

    loss_on_all: bool
    max_length: int
    too_long: str
    bad_rows: str
    template_args: dict[str, Any]
    columns: dict[str, str]


@dataclass(frozen=True)
class Request:
    model_source: str
    model_revision: str
    random_init: bool
    train: list[str]
    eval: list[str]
    eval_fraction: float
    seed: int
    template: str
    options: RowOptions
    cache_dir: Path
    # None: no preview. 0: all rows.
    preview_rows: int | None
    access: Access


def parse_request(text: bytes) -> Request:
    try:
        message = json.loads(text)
    except ValueError as error:
        raise HostError(f"the request is not JSON: {error}") from error
    spec = message.get("spec", {})
    model, data, training = (spec.get(name, {}) for name in ("model", "data", "training"))
    preview = message.get("preview")
    request = Request(
        model_source=model.get("source", ""),
        model_revision=model.get("revision") or "main",
        random_init=model.get("random_init", False),
        train=data.get("train", []),
        eval=data.get("eval", []),
        eval_fraction=float(data.get("eval_fraction", 0)),
        seed=int(training.get("seed", 0)),
        template=data.get("template", ""),
        options=RowOptions(
            loss_on_all=_enum(data, "loss_on", "assistant", "all") == "all",
            max_length=int(data.get("max_length") or training.get("tokens_per_micro_batch", 8192)),
            too_long=_enum(data, "too_long", "truncate", "drop", "fail"),
            bad_rows=_enum(data, "bad_rows", "fail", "drop"),
            template_args=_restore_integers(data.get("template_args", {})),
            columns=dict(sorted(data.get("columns", {}).items())),
        ),
        cache_dir=Path(message.get("cache_dir", "")).absolute(),
        preview_rows=None if preview is None else int(preview.get("rows", 0)),
        access=Access(message.get("allowed_roots", [])),
    )
    _check(request)
    return request


def _check(request: Request) -> None:
    if not request.model_source:
        raise JobError("model.source is required", "model.source")
    if not request.train:
        raise JobError("data.train is required", "data.train")
    if request.options.max_length < 2:
        raise JobError("data.max_length must be 2 or more", "data.max_length")
    # A template would take the text "false" for neither.
    if not isinstance(request.options.template_args.get("enable_thinking", False), bool):
        field = "data.template_args"
        raise JobError(f"{field}.enable_thinking must be true or false, without quotes", field)
    if not 0 <= request.eval_fraction < 1:
        raise JobError("data.eval_fraction must be at least 0 and below 1", "data.eval_fraction")
    if request.eval_fraction and request.eval:
        raise JobError("set data.eval or data.eval_fraction, not both", "data.eval_fraction")


def _enum(data: dict[str, Any], field: str, default: str, *others: str) -> str:
    value = str(data.get(field, default)).lower().removeprefix(f"{field}_")
    if value not in ("unspecified", default, *others):
        raise JobError(f"data.{field} cannot be {data[field]}", f"data.{field}")
    return default if value == "unspecified" else value


def _restore_integers(value: Any) -> Any:
    """A Struct holds every number as a double, which a template would print as `3.0`.

    It keeps no order of keys either, so they are sorted to give the same tokens every time.
    """
    if isinstance(value, dict):
        return {key: _restore_integers(item) for key, item in sorted(value.items())}
    if isinstance(value, list):
        return [_restore_integers(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
