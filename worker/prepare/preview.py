"""Shows the first training examples, reading no further and caching nothing."""

from contextlib import closing
from itertools import groupby, islice
from typing import Any

from prepare.dataset import Dataset
from prepare.encoder import Encoder
from prepare.events import Events
from prepare.rows import IGNORED, Tokens


def preview(dataset: Dataset, rows: int, events: Events) -> dict[str, Any]:
    """Returns a PreparedData that has only the summary of the rows that were read."""
    names = [file.name for file in dataset.sources.files]
    with closing(dataset.examples(events)) as examples:
        for example in islice((each for each in examples if not each.held_out), rows or None):
            body = {
                "file": names[example.file],
                "row": str(example.row),
                "input_ids": example.tokens.ids.tolist(),
                "labels": example.tokens.labels.tolist(),
                "spans": _spans(example.tokens, dataset.encoder),
            }
            events.send("example", body)
    return {"summary": dataset.kept.summary(names, dataset.encoder.options.max_length)}


def _spans(tokens: Tokens, encoder: Encoder) -> list[dict[str, Any]]:
    has_tokenizer = (encoder.model.folder / "tokenizer.json").is_file()
    spans, end, shown = [], 0, 0
    for supervised, run in groupby(label != IGNORED for label in tokens.labels):
        end += sum(1 for _ in run)
        # Decoded from the start, since a decoder may drop the space that begins its input.
        ids = tokens.ids[:end]
        text = encoder.tokenizer.decode(ids) if has_tokenizer else " ".join(map(str, ids))
        if end < len(tokens.ids):
            # The next span shows a character that the two share.
            text = text.rstrip("\ufffd")
        spans.append({"text": text[shown:], "supervised": supervised})
        shown = len(text)
    return spans
