"""Cuts a data file into records. A file's first bytes decide how, and its name breaks ties."""

import gzip
import io
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from prepare.columns import Columns
from prepare.errors import BadFile
from prepare.readers.csv_rows import has_header, read_csv
from prepare.readers.json_rows import read_json
from prepare.readers.record import Record
from prepare.readers.text_rows import read_document
from prepare.sources import DataFile
from prepare.version import Version

_HEAD_BYTES = 4096
_GZIP = b"\x1f\x8b"
# A frame, or the skippable frame with which pzstd begins.
_ZSTD = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")
_COLUMNAR = (b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")
_JSON_START = re.compile(r'(\[\s*)*\{\s*"')
_COLUMNAR_SUFFIXES = (".parquet", ".arrow", ".feather")
_TEXT_SUFFIXES = (".txt", ".text", ".md")
_FOREIGN = {
    b"PK\x03\x04": "a zip archive or an Excel workbook; unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save the sheet as CSV",
    b"\xfd7zXZ": "compressed with xz; unpack it, or use gzip or zstd",
    b"BZh9": "compressed with bzip2; unpack it, or use gzip or zstd",
    b"version https://git-lfs": "a Git LFS pointer; run git lfs pull",
}


def read_records(
    file: DataFile, columns: Columns, warn: Callable[[str], None]
) -> Iterator[tuple[Record, float]]:
    """Yields each record with the share of the file that has been read."""
    if not (size := file.path.stat().st_size) and file.suffix not in _COLUMNAR_SUFFIXES:
        return
    with ExitStack() as stack:
        raw = stack.enter_context(file.path.open("rb"))
        try:
            stream = _decompressed(raw)
            head = stream.peek(_HEAD_BYTES)[:_HEAD_BYTES]
            if head.startswith(_COLUMNAR):
                from prepare.readers.arrow_rows import read_columnar

                if stream is not raw:
                    # These formats are read from their end.
                    copy = stack.enter_context(tempfile.TemporaryFile())
                    shutil.copyfileobj(stream, copy)
                    stream = copy
                yield from read_columnar(stream, head, columns)
                return
            for record in _read_text(stream, head, file.suffix, columns, warn):
                yield record, 1.0 if raw.closed else raw.tell() / size
        except (EOFError, zlib.error, OSError) as error:
            # Only the operating system's errors have a number.
            if getattr(error, "errno", None):
                raise
            raise BadFile(f"the file is damaged or cut short: {error}") from error
        except UnicodeError as error:
            raise BadFile(f"the file's text is damaged: {error}") from error


def _decompressed(raw: io.BufferedReader) -> Any:
    magic = raw.peek(4)
    if magic.startswith(_GZIP):
        return io.BufferedReader(gzip.GzipFile(fileobj=raw))
    if magic.startswith(_ZSTD):
        import pyarrow

        return io.BufferedReader(pyarrow.CompressedInputStream(raw, "zstd"))
    return raw


def _read_text(
    stream: Any, head: bytes, suffix: str, columns: Columns, warn: Callable[[str], None]
) -> Iterator[Record]:
    for magic, what in _FOREIGN.items():
        if head.startswith(magic):
            raise BadFile(f"the file is {what}")
    if suffix in _COLUMNAR_SUFFIXES:
        raise BadFile(f"the file does not begin as a {suffix} file does")
    encoding = _encoding_of(head)
    # Bytes that are not UTF-8 survive as surrogates, so that only their own row is refused.
    errors = "surrogateescape" if encoding == "utf-8-sig" else "surrogatepass"
    text = io.TextIOWrapper(stream, encoding, errors)
    opening = head.decode(encoding, "ignore").lstrip("\ufeff \t\r\n")
    start, is_text = opening[:1], suffix in _TEXT_SUFFIXES and columns.version > Version.V1
    if is_text and not (_JSON_START.match(opening) or has_header(opening, columns)):
        return read_document(text)
    named_json = suffix in (".json", ".jsonl", ".ndjson")
    if named_json or (suffix not in (".csv", ".tsv") and start in ("{", "[")):
        return read_json(text, start == "[", columns, warn)
    return read_csv(text, "\t" if suffix == ".tsv" else ",", columns, warn)


def _encoding_of(head: bytes) -> str:
    if head.startswith((b"\xff\xfe\0\0", b"\0\0\xfe\xff")):
        return "utf-32"
    if head.startswith((b"\xff\xfe", b"\xfe\xff")):
        return "utf-16"
    # With no byte-order mark, the zero half of the first ASCII character gives UTF-16 away.
    if b"\0" in head[:2]:
        return "utf-16-be" if head[0] == 0 else "utf-16-le"
    return "utf-8-sig"
