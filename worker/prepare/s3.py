"""Stages the objects of a bucket's folder into the cache, each under its version."""

import hashlib
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing, suppress
from itertools import takewhile
from pathlib import Path, PurePosixPath

from prepare.bucket import Bucket, Missing, Version
from prepare.cache import ensure_entry
from prepare.errors import JobError
from prepare.events import Events

_PARALLEL_DOWNLOADS = 8
_CHUNK_BYTES = 1 << 20
_WILDCARD = re.compile(r"[*?\[]")


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, default=repr).encode()).hexdigest()[:32]


class S3Folder:
    """The objects that an entry of the job can mean, as they were when it was opened.

    `files` are their names under `url`, and `pattern` is the rest of the entry: one of those names,
    a glob, or "" for all.
    """

    def __init__(self, entry: str, field: str, cache_dir: Path, events: Events) -> None:
        self._bucket = Bucket(entry, field, lambda why: events.progress(f"waiting: {why}"))
        self._cache = cache_dir / "s3"
        self.warnings: list[str] = []
        events.progress("listing the bucket")
        parts = self._bucket.key.split("/")
        self._versions: dict[str, Version] = {}
        # One object can be read without the right to list.
        refusal = None if entry.endswith("/") else self._find_object(parts[-1])
        fixed = parts[:-1] if self._versions else [*takewhile(_is_literal, parts)]
        self._folder, self.pattern = "/".join(fixed), "/".join(parts[len(fixed) :])
        self.url = self._bucket.url(self._folder)
        self._versions = self._versions or dict(self._bucket.list(self._folder))
        if not self._versions:
            problem = "matches no object" if self.pattern else "does not exist"
            raise refusal or JobError(f"{entry} {problem}", field)
        self.files = sorted(self._versions)

    def _find_object(self, name: str) -> JobError | None:
        """Returns why it is denied, which may only be because it is a folder."""
        try:
            if name:
                head = self._bucket.call("head_object", self._bucket.key)
                self._versions[name] = Version(head["ETag"], head["ContentLength"])
        except Missing:
            return None
        except JobError as error:
            return error
        return None

    def download(self, files: list[str], events: Events, activity: str) -> list[Path]:
        if absent := [file for file in files if file not in self._versions]:
            raise JobError(f"{self.url} has no {absent[0]}", self._bucket.field)
        events.progress(activity)
        threads = ThreadPoolExecutor(_PARALLEL_DOWNLOADS)
        try:
            downloads = [threads.submit(self._stage, file, events) for file in files]
            for done, download in enumerate(as_completed(downloads), 1):
                download.result()
                events.progress(activity, fraction=done / len(files))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
        return [download.result() for download in downloads]

    def _stage(self, file: str, events: Events) -> Path:
        key, version = f"{self._folder}/{file}".removeprefix("/"), self._versions[file]
        name = _digest(self._bucket.client.meta.endpoint_url, self._bucket.name, key, version)
        entry = self._cache / "objects" / name[:2] / name
        # Readers choose by the last suffixes, and a key may be longer than a file's name.
        local = "object" + "".join(PurePosixPath(file).suffixes[-2:])[-32:]

        def is_intact(folder: Path) -> bool:
            return (folder / local).is_file() and (folder / local).stat().st_size == version.size

        def fetch_the_rest(path: Path) -> None:
            with path.open("ab") as copy:
                if copy.tell() == version.size:
                    return
                answer = self._bucket.client.get_object(
                    Bucket=self._bucket.name,
                    Key=key,
                    IfMatch=version.etag,
                    Range=f"bytes={copy.tell()}-",
                )
                with closing(answer["Body"]) as body:
                    copy.writelines(body.iter_chunks(_CHUNK_BYTES))

        def build(folder: Path) -> None:
            self._bucket.persist(key, lambda: fetch_the_rest(folder / local))

        ensure_entry(entry, is_intact, build, events)
        return entry / local


class S3Model(S3Folder):
    """Its files also appear under their own names, in a folder for this version of them all."""

    # A hub's model is pinned to its commit. A bucket has none, and a job's identity holds the hash.
    commit = ""

    def __init__(self, source: str, field: str, cache_dir: Path, events: Events) -> None:
        super().__init__(source, field, cache_dir, events)
        if self.pattern:
            raise JobError(f"{source} is not a folder; give the one that has config.json", field)
        self.files = [file for file in self.files if {"", ".", ".."}.isdisjoint(file.split("/"))]
        self._versions = {file: self._versions[file] for file in self.files}
        name = _digest(self._bucket.client.meta.endpoint_url, self.url, self._versions)
        self._links = self._cache / "models" / name

    def download(self, files: list[str], events: Events, activity: str) -> list[Path]:
        for file, staged in zip(files, super().download(files, events, activity), strict=True):
            link = self._links / file
            link.parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):
                link.symlink_to(os.path.relpath(staged, link.parent))
        return [self._links / file for file in files]


def _is_literal(part: str) -> bool:
    return not _WILDCARD.search(part)
