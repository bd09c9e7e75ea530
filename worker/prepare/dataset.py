"""Streams a set of files through the encoder, and accounts for every row."""

import random
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial
from typing import NamedTuple

from prepare.encoder import Encoder, Outcome, Usage
from prepare.errors import BadFile, BadRow, JobError, quote
from prepare.events import Events
from prepare.pool import Overtime, parallel_map
from prepare.readers import read_records
from prepare.readers.record import Record
from prepare.rows import Tokens
from prepare.sources import Sources
from prepare.tally import Tally

_BATCH_BYTES = 256 * 2**10
_BATCH_ROWS = 512


class Example(NamedTuple):
    # An index into the sources' files.
    file: int
    row: int
    tokens: Tokens
    held_out: bool


class _Batch(NamedTuple):
    file: int
    records: list[Record]
    # The share of all the files that has been read.
    fraction: float


class Dataset:
    def __init__(self, sources: Sources, encoder: Encoder, hold_out: float, seed: int) -> None:
        self.sources, self.encoder = sources, encoder
        self.hold_out, self.seed = hold_out, seed if hold_out else 0
        self.kept, self.held_out, self.usage = Tally(), Tally(), Usage()
        # Each with the index of its file.
        self.file_warnings: list[tuple[int, str]] = []

    def examples(self, events: Events) -> Generator[Example, None, None]:
        """Yields the examples in file order, and at their end refuses a set that is unusable."""
        files, choices = self.sources.files, _hold_out_choices(self.hold_out, self.seed)
        activity = "tokenising" + " the evaluation data" * (self.sources.job_field == "data.eval")
        events.progress(activity, 0, 0.0)
        results = parallel_map(
            lambda batch: self.encoder.encode(files[batch.file], batch.records), self._batches()
        )
        try:
            with closing(results):
                for batch, (outcomes, usage) in results:
                    self.usage.add(usage)
                    for outcome in outcomes:
                        if outcome.tokens is None:
                            self._drop(batch.file, outcome)
                        elif next(choices):
                            self.kept.count_held_out()
                            self.held_out.count(batch.file, outcome)
                            yield Example(batch.file, outcome.row, outcome.tokens, True)
                        else:
                            self.kept.count(batch.file, outcome)
                            yield Example(batch.file, outcome.row, outcome.tokens, False)
                    events.progress(activity, self.kept.rows_read, min(batch.fraction, 0.999))
        except Overtime as overtime:
            file, records, _ = overtime.task
            raise JobError(
                f"{files[file].name} rows {records[0].row} to {records[-1].row}: "
                "the chat template ran past its time limit",
                self.encoder.template.field if self.encoder.template else "",
            ) from None
        events.progress(activity, self.kept.rows_read, 1.0)
        self._check_usable()

    def _batches(self) -> Iterator[_Batch]:
        sizes = [file.path.stat().st_size for file in self.sources.files]
        total, before = sum(sizes) or 1, 0
        for index, size in enumerate(sizes):
            for records, share in self._batches_of(index):
                self.encoder.preload(records[0])
                yield _Batch(index, records, (before + share * size) / total)
            before += size

    def _batches_of(self, index: int) -> Iterator[tuple[list[Record], float]]:
        file, warn = self.sources.files[index], partial(self._warn, index)
        records: list[Record] = []
        size, empty, failure = 0, True, None
        try:
            for record, share in read_records(file, self.encoder.columns, warn):
                records.append(record)
                size, empty = size + record.size, False
                if isinstance(record.content, BadRow) and self.encoder.options.bad_rows == "fail":
                    # The job ends at this row, and finding the next may take long.
                    break
                if size >= _BATCH_BYTES or len(records) == _BATCH_ROWS:
                    yield records, share
                    records, size = [], 0
        except BadFile as error:
            where = f"{file.name} row {error.row}" if error.row else file.name
            failure = JobError(f"{where}: {error}", self.sources.job_field)
        if records:
            yield records, 1.0
        if failure:
            raise failure
        if empty:
            warn("the file has no rows")

    def _warn(self, file: int, warning: str) -> None:
        self.file_warnings.append((file, warning))

    def _drop(self, file: int, outcome: Outcome) -> None:
        options = self.encoder.options
        ((reason, cause),) = outcome.notes.items()
        if reason == "bad_row" and options.bad_rows == "fail":
            advice = f"{',' if '; ' in cause else '; fix the row'} or set data.bad_rows: drop"
        elif reason == "too_long" and options.too_long == "fail":
            advice = "; raise data.max_length, or set data.too_long to truncate or drop"
        else:
            self.kept.count(file, outcome)
            return
        where = f"{self.sources.files[file].name} row {outcome.row}"
        raise JobError(f"{where}: {cause}{advice}", self.sources.job_field)

    def _check_usable(self) -> None:
        job_field, names = self.sources.job_field, [file.name for file in self.sources.files]
        if not self.kept.rows_read:
            raise JobError(f"{job_field} has no rows: {names[0]} is empty", job_field)
        usable = self.kept.rows_kept + self.held_out.rows_kept
        if not usable:
            raise JobError(
                f"{job_field} has no row with targets to learn: {self.kept.explain_drops(names)}",
                job_field,
            )
        if self.hold_out and not (self.kept.rows_kept and self.held_out.rows_kept):
            side = "evaluation" if self.kept.rows_kept else "training"
            raise JobError(
                f"data.eval_fraction of {self.hold_out:g} leaves none of the {usable} examples "
                f"for {side}",
                "data.eval_fraction",
            )
        if job_field == "data.train":
            for name in sorted(
                set(self.encoder.columns.mapping.values()) - self.usage.mapped_columns
            ):
                raise JobError(
                    f"data.columns names {quote(name)}, which no row has", "data.columns"
                )


def _hold_out_choices(fraction: float, seed: int) -> Iterator[bool]:
    """Picks one example from each run of about 1 / fraction, so the share is exact at any size."""
    while not fraction:
        yield False
    generator, start, runs = random.Random(seed), 0, 0
    while True:
        runs += 1
        end = round(min(runs / fraction, 2**62))
        chosen = start + int(generator.random() * (end - start))
        yield from (index == chosen for index in range(start, end))
        start = end
