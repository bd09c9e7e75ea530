"""Local files on their way to a cluster, and results on their way back."""

import glob
import itertools
import os
import posixpath
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from temper.errors import AlreadyExists, InvalidArgument, TemperError
from temper.v1.job_service_pb2 import FileChunk, Team, UploadFilesRequest
from temper.v1.spec_pb2 import JobSpec

_CHUNK_BYTES = 1 << 20


def _absolute(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.normpath(Path(path).expanduser().absolute()))


def _visible_files(path: Path) -> Iterator[Path]:
    if path.is_file():
        yield path
    for folder, folders, names in os.walk(path):
        folders[:] = [name for name in folders if not name.startswith(".")]
        files = (Path(folder, name) for name in names if not name.startswith("."))
        yield from filter(Path.is_file, files)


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
        files = sorted({file for match in matches for file in _visible_files(match)})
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


def place(spec: JobSpec, team: Team, always: bool, send: Callable[[Upload], str]) -> None:
    """Makes the spec's paths the cluster's, by the rules of `temper submit`."""

    def on_cluster(path: str) -> bool:
        if not team.folders:  # A controller without teams shares the caller's files.
            return not always
        here = _absolute(path)
        if here.exists():
            return any(here.resolve().is_relative_to(Path(f).resolve()) for f in team.folders)
        names = (PurePosixPath(path), PurePosixPath(here.as_posix()))
        return any(name.is_relative_to(folder) for name in names for folder in team.folders)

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

    source = spec.model.source
    if source.startswith((".", "~", "/")) or (source and Path(source).is_dir()):
        spec.model.source = move("model.source", source)
    spec.model.adapter = move("model.adapter", spec.model.adapter)
    spec.data.train[:] = [move("data.train", path) for path in spec.data.train]
    spec.data.eval[:] = [move("data.eval", path) for path in spec.data.eval]
    spec.data.template = move("data.template", spec.data.template)
    output = spec.output.dir
    if output.startswith(("/", "~")) or (output and on_cluster(output)):
        spec.output.dir = as_written(output)
    elif output:
        spec.output.dir = posixpath.normpath(posixpath.join(team.home, Path(output).as_posix()))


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
