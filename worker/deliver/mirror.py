"""Copies a job's results to output.mirror.

S3 cannot publish several objects at once, but it hides a multipart upload until that is completed.
So all the bytes are sent first, and then the uploads are completed one after another: the files by
which a loader knows a model after the rest, and the manifest last.
"""

import base64
import hashlib
import io
import json
import mimetypes
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, BinaryIO

from prepare.errors import JobError, PassingError
from prepare.mirror_place import MANIFEST, MARK, RESULTS, MirrorPlace
from prepare.output_folder import OutputFolder

PART_BYTES = 32 << 20
_MAX_PARTS = 10_000
_PARALLEL_PARTS = 8
_SEALS = ("adapter/adapter_config.json", "model/config.json", MANIFEST)


class _Upload:
    """An object that has all its bytes in the store, and is not visible yet."""

    def __init__(self, place: MirrorPlace, name: str, mark: str) -> None:
        self._place, self._key = place, place.under(name)
        self._parts: list[dict[str, Any]] = []
        self._abort_earlier()
        kind = mimetypes.guess_type(name)[0] or "application/octet-stream"
        self._id = self._call("create_multipart_upload", Metadata={MARK: mark}, ContentType=kind)[
            "UploadId"
        ]

    def _call(self, method: str, **arguments: Any) -> Any:
        return self._place.call(method, self._key, **arguments)

    def _abort_earlier(self) -> None:
        """The parts of a try that was cut off would be paid for until someone removed them."""
        place = self._place
        with suppress(JobError):  # The keys need not allow it.
            found = place.persist(
                self._key,
                lambda: place.client.list_multipart_uploads(Bucket=place.name, Prefix=self._key),
            )
            for upload in found.get("Uploads", []):
                if upload["Key"] == self._key:
                    self._call("abort_multipart_upload", UploadId=upload["UploadId"])

    def send(self, file: BinaryIO, sent: Callable[[], None]) -> int:
        """Returns the file's size."""
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        part_bytes = max(PART_BYTES, -(-size // _MAX_PARTS))
        count = max(1, -(-size // part_bytes))

        def send_part(number: int, data: bytes) -> dict[str, Any]:
            digest = base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()
            answer = self._call(
                "upload_part", UploadId=self._id, PartNumber=number, Body=data, ContentMD5=digest
            )
            sent()
            return {"PartNumber": number, "ETag": answer["ETag"]}

        with ThreadPoolExecutor(_PARALLEL_PARTS) as threads:
            for first in range(1, count + 1, _PARALLEL_PARTS):
                numbers = range(first, min(first + _PARALLEL_PARTS, count + 1))
                self._parts += threads.map(
                    send_part, numbers, (file.read(part_bytes) for _ in numbers)
                )
        if file.tell() != size:
            raise PassingError(
                f"the file for {self._place.url(self._key)} changed while it was read"
            )
        return size

    def publish(self) -> None:
        self._call(
            "complete_multipart_upload", UploadId=self._id, MultipartUpload={"Parts": self._parts}
        )


def mirror(job: dict[str, Any], folder: OutputFolder, problem: Callable[[str], None]) -> None:
    """`problem` is told why the store is waited for, and "" when it answers."""
    place, mark = MirrorPlace(job["spec"]["output"]["mirror"], problem), folder.run_mark()
    names = [name for top in RESULTS for name in folder.files(top)]
    if not mark or set(names).isdisjoint(_SEALS):
        raise JobError(f"{folder.path} no longer holds this job's results")
    place.earlier_results(mark)

    uploads, sizes = {}, {}
    for name in names:
        uploads[name] = _Upload(place, name, mark)
        with folder.open(name) as file:
            sizes[name] = uploads[name].send(file, lambda: problem(""))
    manifest = {"version": 1, "job_id": job["id"], "step": job["exported_step"], "files": sizes}
    uploads[MANIFEST] = _Upload(place, MANIFEST, mark)
    uploads[MANIFEST].send(io.BytesIO(json.dumps(manifest, indent=2).encode()), lambda: None)
    if folder.job_id() != job["id"]:
        raise JobError(f"another job took {folder.path} while its results were being read")

    def order(name: str) -> int:
        return _SEALS.index(name) if name in _SEALS else -1

    # A run that was continued has older results here, which must not be taken for these.
    for name in sorted(place.earlier_results(mark), key=order, reverse=True):
        if name in _SEALS or name not in uploads:
            place.call("delete_object", place.under(name))
    for name in sorted(uploads, key=order):
        uploads[name].publish()
