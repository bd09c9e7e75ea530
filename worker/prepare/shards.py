"""Writes and checks a folder of token shards, in the format that prepare.proto gives."""

import hashlib
import json
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from prepare.rows import Tokens

FORMAT_VERSION = 1
_FILES = ("offsets.bin", "ids.bin", "labels.bin")


class ShardWriter:
    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        self._folder = folder
        self._files = [(folder / name).open("wb") for name in _FILES]
        self._hashes = [hashlib.sha256() for _ in _FILES]
        self._examples = self._tokens = 0
        self._write(struct.pack("<q", 0), b"", b"")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        for file in self._files:
            file.close()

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
        }
        (self._folder / "manifest.json").write_text(json.dumps(manifest | extra, default=sorted))

    def _write(self, *parts: bytes) -> None:
        for file, digest, part in zip(self._files, self._hashes, parts, strict=True):
            file.write(part)
            digest.update(part)


def read_manifest(folder: Path) -> dict[str, Any]:
    manifest: dict[str, Any] = json.loads((folder / "manifest.json").read_bytes())
    return manifest


def is_intact(folder: Path) -> bool:
    try:
        expected: str = read_manifest(folder)["fingerprint"]
        return expected == _fingerprint(hash_file(folder / name) for name in _FILES)
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return False


def hash_file(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _fingerprint(digests: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(digests)).hexdigest()
