"""The stage from start to end."""

from pathlib import Path
from typing import Any

from prepare import findings
from prepare.dataset import Dataset
from prepare.encoder import Encoder
from prepare.events import Events, bounded
from prepare.model import resolve_model
from prepare.overlay import write_overlay
from prepare.prepared import prepare_shards
from prepare.preview import preview
from prepare.request import Request, Selection
from prepare.sources import find_sources
from prepare.template_source import find_template
from prepare.usage import Usage
from prepare.vocabulary import describe_vocabulary


def run(request: Request, events: Events) -> dict[str, Any]:
    """Returns the PreparedInputs."""
    model = resolve_model(request, events)
    inputs: dict[str, Any] = {
        "model_dir": str(model.folder),
        "model_revision": model.repo.commit if model.repo else "",
    }
    warnings = list(model.repo.warnings if model.repo else [])
    if request.mirror and request.preview_rows is None and not request.model_only:
        from prepare.mirror_place import check_mirror

        warnings += check_mirror(request.mirror, Path(request.output_dir))
    if not request.model_only:
        encoder = Encoder(model, find_template(request, model), request.options)
        inputs |= _prepare_data(request, encoder, events, warnings)
    if request.preview_rows is None and not request.random_init:
        model.download_weights(events)
    return inputs | {"warnings": bounded(warnings)}


def _prepare_data(
    request: Request, encoder: Encoder, events: Events, warnings: list[str]
) -> dict[str, Any]:
    def open_dataset(selections: list[Selection]) -> Dataset:
        return Dataset(find_sources(selections, request, events), encoder, request)

    train = open_dataset(request.train)
    datasets, is_whole = [train], request.preview_rows is None
    inputs: dict[str, Any] = {"preparation_version": request.options.version}
    if request.preview_rows is not None:
        inputs["train"] = preview(train, request.preview_rows, events)
    else:
        if request.eval:
            datasets.append(open_dataset(request.eval))
        parts = [part for d in datasets for part in prepare_shards(d, request.cache_dir, events)]
        inputs.update(zip(("train", "eval"), parts, strict=False))
        inputs |= write_overlay(encoder, train.usage, request.cache_dir, events)
        if request.eval:
            warnings += findings.of_overlap(parts[0]["dir"], parts[1]["dir"])

    usage = Usage()
    for name, dataset in zip(("train", "eval"), datasets, strict=False):
        usage.add(dataset.usage)
        if dataset.parts[0].selection.job_field != "data.eval_split":
            inputs[name]["sources"] = [entry for part in dataset.parts for entry in part.pinned]
    vocabulary, of_tokens = describe_vocabulary(encoder, train.usage, request.lora, is_whole)
    # Those about single files come last, since only so many are shown.
    warnings += findings.of_rows(usage, request) + findings.of_training(train) + of_tokens
    warnings += [warning for dataset in datasets for warning in findings.of_files(dataset)]
    args = train.usage.template_defaults() | request.options.template_args
    return inputs | vocabulary | {"template_args": args if usage.templated else {}}
