"""Local files on their way to a cluster, and results on their way back."""

import glob
import itertools
import os
import posixpath
import re
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from google.protobuf.message import Message

from temper.errors import AlreadyExists, InvalidArgument, TemperError
from temper.v1 import options_pb2
from temper.v1.job_service_pb2 import FileChunk, Team, UploadFilesRequest
from temper.v1.spec_pb2 import JobSpec

_CHUNK_BYTES = 1 << 20


def _absolute(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.normpath(Path(path).expanduser().absolute()))


def _visible_files(path: Path, visited: set[Path]) -> Iterator[Path]:
    """As the cluster reads a folder: through links, each folder once, and without hidden names."""
    if path.is_file():
        yield path
    elif not path.is_dir():
        warnings.warn(f"{str(path)!r} is left out: it leads to no file or folder", stacklevel=1)
    elif path.resolve() not in visited:
        visited.add(path.resolve())
        for entry in sorted(path.iterdir()):
            if not entry.name.startswith("."):
                yield from _visible_files(entry, visited)


def _rewrite_paths(
    section: Message, change: Callable[[str, int, str], str], prefix: str = ""
) -> None:
    """Replaces each path with `change(field, kind, path)`, going by spec.proto's options."""
    for field, value in section.ListFields():
        name = prefix + field.name
        options: Any = field.GetOptions().Extensions
        items = value if field.is_repeated else [value]
        if kind := options[options_pb2.path]:
            builtins = options[options_pb2.builtin]
            paths = [path if path in builtins else change(name, kind, path) for path in items]
            if field.is_repeated:
                value[:] = paths
            else:
                setattr(section, field.name, paths[0])
        elif field.message_type and not field.message_type.GetOptions().map_entry:
            for item in items:
                _rewrite_paths(item, change, f"{name}.")


@dataclass(frozen=True)
class Upload:
    """The files that a file, a folder or a glob names. `name` is that, relative to `base`."""

    base: Path
    name: str
    files: list[Path]

    @classmethod
    def find(cls, pattern: str | os.PathLike[str]) -> "Upload":
        path = _absolute(pattern)
        if path.exists():
            base, matches = path.parent, [path]
        else:
            fixed = itertools.takewhile(lambda part: not re.search(r"[*?[]", part), path.parts)
            base = Path(*fixed)
            matches = [Path(name) for name in glob.glob(str(path), recursive=True)]  # noqa: PTH207
        files = sorted({file for match in matches for file in _visible_files(match, set())})
        return cls(base, path.relative_to(base).as_posix(), files)

    def check(self, team: Team, field: str | None = None) -> None:
        path = self.base / self.name
        if not self.files:
            raise InvalidArgument(f"{path} names no file on this host", field)
        size = sum(file.stat().st_size for file in self.files)
        if size > team.max_upload_bytes:
            limit = f"an upload may have at most {team.max_upload_bytes:,}"
            advice = f"so copy it into {team.home}"
            raise InvalidArgument(f"{path} has {size:,} bytes; {limit}, {advice}", field)

    def requests(self) -> Iterator[UploadFilesRequest]:
        for file in self.files:
            name = file.relative_to(self.base).as_posix()
            with file.open("rb") as stream:
                data = stream.read(_CHUNK_BYTES)
                yield UploadFilesRequest(chunk=FileChunk(path=name, data=data))  # Even if empty.
                while data := stream.read(_CHUNK_BYTES):
                    yield UploadFilesRequest(chunk=FileChunk(path=name, data=data))


def place(
    spec: JobSpec, base: Path, team: Team, always: bool, send: Callable[[Upload], str]
) -> None:
    """Makes the spec's paths, which start at `base`, the cluster's, as `temper submit` does."""

    def on_cluster(path: str) -> bool:
        if not team.folders:  # A controller without teams shares the caller's files.
            return not always
        here, folders = _absolute(path), [*team.folders, *team.read_only_folders]
        if here.exists():
            return any(here.resolve().is_relative_to(Path(f).resolve()) for f in folders)
        names = (PurePosixPath(path), PurePosixPath(here.as_posix()))
        return any(name.is_relative_to(folder) for name in names for folder in folders)

    def as_written(path: str) -> str:
        return path if path.startswith("/") else _absolute(path).as_posix()

    def move(field: str, path: str) -> str:
        if not path or "://" in path:
            return path
        if on_cluster(path) and not always:
            return as_written(path)
        upload = Upload.find(path)
        if not upload.files and on_cluster(path):
            return as_written(path)
        upload.check(team, field)
        return send(upload)

    def change(field: str, kind: int, path: str) -> str:
        is_whole = path.startswith(("/", "~")) or "://" in path
        here = path if is_whole or not path else _absolute(base / path).as_posix()
        if kind == options_pb2.PATH_KIND_OUTPUT:
            if path.startswith(("/", "~")) or on_cluster(here):
                return as_written(here)
            return posixpath.normpath(posixpath.join(team.home, Path(path).as_posix()))
        if kind == options_pb2.PATH_KIND_MODEL:
            local = path.startswith((".", "~", "/")) or Path(here).is_dir()
        else:
            local = kind != options_pb2.PATH_KIND_REVISION
        return move(field, here) if local else path

    _rewrite_paths(spec, change)


def receive(chunks: Iterable[FileChunk], folder: str | os.PathLike[str]) -> Path:
    """The folder appears only once it is whole."""
    target = _absolute(folder)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise AlreadyExists(f"{target} is not empty; name another folder")
    target.parent.mkdir(parents=True, exist_ok=True)
    private = Path(tempfile.mkdtemp(prefix=".receiving-", dir=target.parent))
    try:
        draft = private / "files"
        draft.mkdir()
        for name, pieces in itertools.groupby(chunks, lambda chunk: chunk.path):
            file = _absolute(draft / name)
            if draft not in file.parents:
                raise TemperError(f"the controller sent {name!r}, which is no relative path")
            file.parent.mkdir(parents=True, exist_ok=True)
            with file.open("xb") as stream:
                stream.writelines(piece.data for piece in pieces)
        if target.exists():
            target.rmdir()
        draft.rename(target)
    finally:
        shutil.rmtree(private, ignore_errors=True)
    return target
