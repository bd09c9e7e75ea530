"""The prefix that output.mirror names, which one run may fill and refill, and no other."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from prepare.bucket import Bucket
from prepare.errors import JobError, PassingError
from prepare.output_folder import OutputFolder

FIELD = "output.mirror"
RESULTS = ("metrics.jsonl", "report.html", "tensorboard", "adapter", "model")
MANIFEST = "temper-mirror.json"
# The metadata in which each object holds its run's mark.
MARK = "temper-run"


class MirrorPlace(Bucket):
    def __init__(self, url: str, waiting: Callable[[str], None] | None = None) -> None:
        super().__init__(url, FIELD, waiting)

    def earlier_results(self, mark: str) -> list[str]:
        """What the run with this mark has put here. Refuses to replace anything else."""
        ours = (*RESULTS, MANIFEST)
        names = [name for name, _ in self.list(self.key) if name.partition("/")[0] in ours]
        for name in names:
            metadata = self.call("head_object", self.under(name))["Metadata"]
            if (
                not mark
                or {key.lower(): value for key, value in metadata.items()}.get(MARK) != mark
            ):
                raise JobError(
                    f"{self.url(self.key)} already holds {name}, which this run did not put there; "
                    f"remove it, or choose another {FIELD}",
                    FIELD,
                )
        return names


def check_mirror(url: str, output_dir: Path) -> list[str]:
    """Refuses, before it trains, a job whose results could not be mirrored. Returns warnings."""
    place = MirrorPlace(url)
    try:
        place.earlier_results(OutputFolder(output_dir).run_mark())
        # An upload that is never completed shows the right to write, and leaves no object.
        upload = place.call("create_multipart_upload", place.under(MANIFEST))
        with suppress(JobError):
            place.call("abort_multipart_upload", place.under(MANIFEST), UploadId=upload["UploadId"])
    except PassingError as error:
        return [f"{FIELD} could not be checked, and will be tried after training: {error}"]
    return []
