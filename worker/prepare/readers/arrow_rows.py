"""Streams Parquet, and Arrow's file and stream formats."""

from collections.abc import Iterator
from typing import Any, BinaryIO

import pyarrow

from prepare.columns import Columns
from prepare.errors import BadFile, BadRow
from prepare.readers.record import Record
from prepare.unread import NOT_LOADED
from prepare.values import MAX_ROW_CHARACTERS, TOO_LARGE, fold

_ROWS_AT_ONCE = 64
# In memory a token id takes eight bytes, where the limit counts one.
_MAX_ROW_BYTES = 8 * MAX_ROW_CHARACTERS
# The columns that are read, the names of all, and the share of the file that has been read.
_Batch = tuple[Any, list[str], float]


def read_columnar(file: BinaryIO, head: bytes, columns: Columns) -> Iterator[tuple[Record, float]]:
    """Yields each record with the share of the file that has been read."""
    file.seek(0)
    read = _parquet_batches if head.startswith(b"PAR1") else _arrow_batches
    row = 0
    try:
        for batch, names, fraction in read(file, columns):
            others = {name: NOT_LOADED for name in names if not columns.is_read(fold(name))}
            for content, size in _rows_of(batch):
                row += 1
                cells = content | others if isinstance(content, dict) else content
                yield Record(row, cells, size), fraction
    except (pyarrow.ArrowException, KeyError) as error:
        raise BadFile(f"the file is damaged or cut short: {error}") from error


def _parquet_batches(file: BinaryIO, columns: Columns) -> Iterator[_Batch]:
    from pyarrow.parquet import ParquetFile

    # With a buffer, a row group is read a page at a time instead of whole.
    parquet = ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    names = parquet.schema_arrow.names
    wanted, done = _wanted(names, columns), 0
    for group in range(parquet.num_row_groups):
        for batch in parquet.iter_batches(_ROWS_AT_ONCE, [group], wanted, use_threads=False):
            done += len(batch)
            yield batch, names, done / parquet.metadata.num_rows


def _arrow_batches(file: BinaryIO, columns: Columns) -> Iterator[_Batch]:
    # Mapped, since a writer may have put the whole table into one batch.
    mapped = pyarrow.memory_map(f"/proc/self/fd/{file.fileno()}")
    if mapped.read_at(6, 0) == b"ARROW1":
        reader = pyarrow.ipc.open_file(mapped)
        count = reader.num_record_batches
        batches = ((reader.get_batch(at), (at + 1) / count) for at in range(count))
    else:
        reader = pyarrow.ipc.open_stream(mapped)
        batches = ((batch, mapped.tell() / mapped.size()) for batch in reader)
    wanted, begin = _wanted(reader.schema.names, columns), 0.0
    for batch, end in batches:
        batch.validate(full=True)
        for at in range(0, len(batch), _ROWS_AT_ONCE):
            part = batch.select(wanted).slice(at, _ROWS_AT_ONCE)
            yield part, reader.schema.names, begin + (end - begin) * at / len(batch)
        begin = end


def _wanted(names: list[str], columns: Columns) -> list[str]:
    if not columns.recognises([fold(name) for name in names]):
        raise BadFile(columns.explain_unknown(names))
    return [name for name in names if columns.is_read(fold(name))]


def _rows_of(batch: Any) -> Iterator[tuple[dict[str, Any] | BadRow, int]]:
    size = batch.nbytes
    if size <= _MAX_ROW_BYTES:
        for cells in batch.to_pylist(maps_as_pydicts="strict"):
            yield cells, size // len(batch)
    elif len(batch) == 1:
        yield BadRow(TOO_LARGE), size
    else:
        for at in range(len(batch)):
            yield from _rows_of(batch.slice(at, 1))
