"""Shows the first training examples, reading no further and caching nothing."""

from contextlib import closing
from itertools import groupby, islice
from typing import Any

from prepare.dataset import Dataset
from prepare.encoder import Encoder
from prepare.events import Events
from prepare.token_rows import IGNORED, Tokens


def preview(dataset: Dataset, rows: int, events: Events) -> dict[str, Any]:
    """Returns a PreparedData that has only the summary of the rows that were read."""
    with closing(dataset.rows(events)) as all_rows:
        trained = (row for row in all_rows if not row.held_out)
        examples = ((row, tokens) for row in trained for tokens in row.outcome.examples * row.times)
        for row, tokens in islice(examples, rows or None):
            body = {
                "file": dataset.names[row.file],
                "row": str(row.outcome.row),
                "input_ids": tokens.ids.tolist(),
                "labels": tokens.labels.tolist(),
                "spans": _spans(tokens, dataset.encoder),
            }
            events.send("example", body)
    return {"summary": dataset.summary(dataset.kept)}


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
