"""The stage from start to end."""

from typing import Any

from prepare.dataset import Dataset
from prepare.encoder import Encoder, Usage
from prepare.events import Events
from prepare.model import resolve_model
from prepare.overlay import write_overlay
from prepare.prepared import prepare_shards
from prepare.preview import preview
from prepare.request import Request
from prepare.sources import find_sources
from prepare.template_source import find_template


def run(request: Request, events: Events) -> dict[str, Any]:
    """Returns the PreparedInputs."""
    model = resolve_model(request, events)
    encoder = Encoder(model, find_template(request, model), request.options)

    def open_dataset(entries: list[str], job_field: str) -> Dataset:
        sources = find_sources(entries, job_field, request.access, events)
        return Dataset(sources, encoder, request.eval_fraction, request.seed)

    datasets = [open_dataset(request.train, "data.train")]
    inputs: dict[str, Any] = {
        "model_dir": str(model.folder),
        "model_revision": model.repo.commit if model.repo else "",
    }
    if request.preview_rows is not None:
        inputs["train"] = preview(datasets[0], request.preview_rows, events)
    else:
        if request.eval:
            datasets.append(open_dataset(request.eval, "data.eval"))
        parts = [part for d in datasets for part in prepare_shards(d, request.cache_dir, events)]
        inputs.update(zip(("train", "eval"), parts, strict=False))
        inputs["export_overlay_dir"] = write_overlay(
            model, encoder.template, datasets[0].usage, request.cache_dir, events
        )
        if not request.random_init:
            model.download_weights(events)

    usage, warnings = Usage(), list(model.repo.warnings if model.repo else [])
    for name, dataset in zip(("train", "eval"), datasets, strict=False):
        files = dataset.sources.files
        inputs[name]["sources"] = dataset.sources.pinned
        usage.add(dataset.usage)
        warnings += dataset.sources.warnings
        warnings += [f"{files[file].name}: {warning}" for file, warning in dataset.file_warnings]
    warnings += sorted(usage.warnings)
    args = request.options.template_args
    if args and not usage.templated:
        warnings.append("data.template_args has no effect, since no row is a chat")
    defaults = {"enable_thinking": False} if usage.thinking_off else {}
    return inputs | {
        "template_args": defaults | args if usage.templated else {},
        "warnings": warnings,
    }
