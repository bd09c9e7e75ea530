"""A dataset's token shards, from the cache or newly written into it."""

import hashlib
import json
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

from prepare import shards
from prepare.cache import ensure_entry
from prepare.dataset import Dataset
from prepare.encoder import Usage
from prepare.errors import HostError
from prepare.events import Events
from prepare.tally import Tally

_MODEL_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
_MODEL_SETTINGS = ("model_type", "vocab_size", "eos_token_id", "tokenizer_class")


def prepare_shards(dataset: Dataset, cache_dir: Path, events: Events) -> list[dict[str, Any]]:
    """Returns a PreparedData for the kept rows, and one for the held-out rows if there are any.

    Afterwards `dataset` holds the counts and warnings, whether or not its rows were read.
    """
    parts = ["kept", "held_out"] if dataset.hold_out else ["kept"]
    stamps = _stamps(dataset)
    entry = cache_dir / "shards" / _cache_key(dataset, events)

    def build(folder: Path) -> None:
        _write(dataset, [folder / part for part in parts], events)
        for file, before, after in zip(
            dataset.sources.files, stamps, _stamps(dataset), strict=True
        ):
            if before != after:
                raise HostError(f"{file.name} changed while it was being read; try again")

    ensure_entry(entry, lambda e: all(shards.is_intact(e / part) for part in parts), build, events)
    manifests = [shards.read_manifest(entry / part) for part in parts]
    dataset.usage.add(Usage(**manifests[0]["usage"]))
    dataset.file_warnings = manifests[0]["file_warnings"]
    names = [file.name for file in dataset.sources.files]
    return [
        {
            "dir": str(entry / part),
            "fingerprint": manifest["fingerprint"],
            "summary": Tally(**manifest["tally"]).summary(
                names, dataset.encoder.options.max_length
            ),
        }
        for part, manifest in zip(parts, manifests, strict=True)
    ]


def _write(dataset: Dataset, folders: list[Path], events: Events) -> None:
    with ExitStack() as stack:
        writers = [stack.enter_context(shards.ShardWriter(folder)) for folder in folders]
        for example in stack.enter_context(closing(dataset.examples(events))):
            writers[example.held_out].add(example.tokens)
        usage = asdict(dataset.usage)
        for writer, tally in zip(writers, (dataset.kept, dataset.held_out), strict=False):
            writer.finish(
                {"tally": asdict(tally), "usage": usage, "file_warnings": dataset.file_warnings}
            )


def _stamps(dataset: Dataset) -> list[tuple[int, int, int]]:
    stats = (file.path.stat() for file in dataset.sources.files)
    return [(stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in stats]


def _cache_key(dataset: Dataset, events: Events) -> str:
    """Covers all that decides the tokens, this package's code included, and no path."""
    encoder, files = dataset.encoder, dataset.sources.files
    model, template = encoder.model, encoder.template
    data = []
    for done, file in enumerate(files):
        events.progress("hashing the data", fraction=done / len(files))
        data.append([file.suffix, shards.hash_file(file.path).hex()])
    model_files = [model.folder / name for name in _MODEL_FILES]
    inputs = {
        "code": [shards.hash_file(p).hex() for p in sorted(Path(__file__).parent.rglob("*.py"))],
        "data": data,
        "tokenizer": [path.is_file() and shards.hash_file(path).hex() for path in model_files],
        "model": [model.repo and model.source, *map(model.setting, _MODEL_SETTINGS)],
        "template": template and [template.text, template.text_for_tools],
        "options": asdict(encoder.options),
        "hold_out": [dataset.hold_out, dataset.seed],
    }
    return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:32]
