"""Writes and checks a folder of token shards, in the format that prepare.proto gives."""

import hashlib
import json
import struct
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Self

from prepare.token_rows import Tokens

FORMAT_VERSION = 1
DIGEST_BYTES = 8
_FILES = ("offsets.bin", "ids.bin", "labels.bin")
# A digest of each row, for finding the rows that two folders share. The engine does not read it.
_ROWS = "rows.bin"
_CHUNK_BYTES = 2**18


class ShardWriter:
    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        self._folder = folder
        self._files = [(folder / name).open("wb") for name in _FILES]
        self._rows, self._rows_hash = (folder / _ROWS).open("wb"), hashlib.sha256()
        self._hashes = [hashlib.sha256() for _ in _FILES]
        self._examples = self._tokens = 0
        self._write(struct.pack("<q", 0), b"", b"")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        for file in (*self._files, self._rows):
            file.close()

    def add_row(self, digest: bytes) -> None:
        self._rows.write(digest)
        self._rows_hash.update(digest)

    def add(self, tokens: Tokens) -> None:
        self._examples += 1
        self._tokens += len(tokens.ids)
        self._write(struct.pack("<q", self._tokens), tokens.ids.tobytes(), tokens.labels.tobytes())

    def finish(self, extra: dict[str, Any]) -> None:
        manifest = {
            "version": FORMAT_VERSION,
            "examples": self._examples,
            "tokens": self._tokens,
            "fingerprint": _fingerprint(digest.digest() for digest in self._hashes),
            "rows_hash": self._rows_hash.hexdigest(),
        }
        # Read back, so that the checksum covers what a reader will have.
        manifest = json.loads(json.dumps(manifest | extra, default=sorted))
        manifest["checksum"] = _checksum(manifest)
        (self._folder / "manifest.json").write_text(json.dumps(manifest))

    def _write(self, *parts: bytes) -> None:
        for file, digest, part in zip(self._files, self._hashes, parts, strict=True):
            file.write(part)
            digest.update(part)


def read_manifest(folder: Path) -> dict[str, Any]:
    manifest: dict[str, Any] = json.loads((folder / "manifest.json").read_bytes())
    return manifest


def is_intact(folder: Path, on_chunk: Callable[[int], None]) -> bool:
    try:
        if not all((folder / name).is_file() for name in (*_FILES, _ROWS, "manifest.json")):
            return False
        manifest = read_manifest(folder)
        found = {
            "checksum": _checksum({k: v for k, v in manifest.items() if k != "checksum"}),
            "fingerprint": _fingerprint(hash_file(folder / name, on_chunk) for name in _FILES),
            "rows_hash": hash_file(folder / _ROWS).hex(),
        }
    except (FileNotFoundError, ValueError, AttributeError):
        return False
    return all(manifest.get(name) == value for name, value in found.items())


def row_digests(folder: Path) -> Iterator[bytes]:
    with (folder / _ROWS).open("rb") as file:
        yield from iter(lambda: file.read(DIGEST_BYTES), b"")


def hash_file(path: Path, on_chunk: Callable[[int], None] = lambda _size: None) -> bytes:
    digest = hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
            on_chunk(len(chunk))
    return digest.digest()


def _checksum(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def _fingerprint(digests: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(digests)).hexdigest()
