"""One commit of a model or dataset on the Hugging Face hub.

huggingface_hub reads the endpoint, the token and the cache folder from the environment.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
from huggingface_hub import HfApi, constants, errors, hf_hub_download, snapshot_download
from huggingface_hub.file_download import repo_folder_name

from prepare.errors import HostError, JobError
from prepare.events import Events

_PARALLEL_DOWNLOADS = 8
_TIMEOUT_SECONDS = 60


class HubRepo:
    def __init__(self, kind: str, name: str, revision: str, field: str) -> None:
        """Resolves `revision`, from this host's hub cache if the hub cannot be reached."""
        self._kind, self._name, self._revision, self._field = kind, name, revision, field
        self._cached: Path | None = None
        self.warnings: list[str] = []
        try:
            with self._explained():
                describe = HfApi().model_info if kind == "model" else HfApi().dataset_info
                info = describe(name, revision=revision, timeout=_TIMEOUT_SECONDS)
            self.commit = info.sha or revision
            self.files = sorted(file.rfilename for file in info.siblings or [])
        except HostError as error:
            self._cached = folder = self._find_cached(error)
            self.commit = folder.name
            self.files = sorted(
                str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()
            )
            self.warnings.append(f"{error}; using the files of {name} that were downloaded before")

    def download(self, files: list[str], events: Events, activity: str) -> list[Path]:
        events.progress(activity)
        threads = ThreadPoolExecutor(_PARALLEL_DOWNLOADS)
        try:
            downloads = [threads.submit(self._download, file) for file in files]
            for done, download in enumerate(as_completed(downloads), 1):
                download.result()
                events.progress(activity, fraction=done / len(files))
        except BaseException:
            threads.shutdown(wait=False, cancel_futures=True)
            raise
        threads.shutdown()
        self._remember_revision()
        return [download.result() for download in downloads]

    def _download(self, file: str) -> Path:
        if file not in self.files:
            if self._cached:
                raise HostError(f"the hub cannot be reached, and {self._name} needs {file}")
            raise JobError(f'{self._kind} "{self._name}" has no {file}', self._field)
        if self._cached:
            return self._cached / file
        with self._explained():
            return Path(
                hf_hub_download(self._name, file, repo_type=self._kind, revision=self.commit)
            )

    def _remember_revision(self) -> None:
        """A download by commit leaves the cache unable to resolve a branch without the hub."""
        if self._cached or self._revision == self.commit:
            return
        folder = repo_folder_name(repo_id=self._name, repo_type=self._kind)
        ref = Path(constants.HF_HUB_CACHE, folder, "refs", self._revision)
        # The cache may be read-only.
        with suppress(OSError):
            if not ref.exists() or ref.read_text() != self.commit:
                ref.parent.mkdir(parents=True, exist_ok=True)
                ref.write_text(self.commit)

    def _find_cached(self, error: HostError) -> Path:
        try:
            return Path(
                snapshot_download(
                    self._name,
                    repo_type=self._kind,
                    revision=self._revision,
                    local_files_only=True,
                )
            )
        except FileNotFoundError:
            raise error from None

    @contextmanager
    def _explained(self) -> Iterator[None]:
        what = f'{self._kind} "{self._name}"'
        try:
            yield
        except errors.HFValidationError as error:
            raise JobError(f"{what} is not a hub id: {error}", self._field) from error
        except errors.RevisionNotFoundError as error:
            field = "model.revision" if self._kind == "model" else self._field
            raise JobError(f'{what} has no revision "{self._revision}"', field) from error
        except errors.GatedRepoError as error:
            advice = "accept its terms on the hub, and set HF_TOKEN on the worker"
            raise JobError(f"{what} is gated; {advice}", self._field) from error
        except errors.HfHubHTTPError as error:
            status = error.response.status_code
            if status not in (401, 403, 404):
                raise HostError(f"the hub answered HTTP {status} for {what}") from error
            advice = "check the name, and set HF_TOKEN on the worker if it is private"
            raise JobError(
                f"the hub does not serve {what} (HTTP {status}); {advice}", self._field
            ) from error
        except (httpx.HTTPError, ConnectionError, errors.LocalEntryNotFoundError) as error:
            raise HostError(f"the hub cannot be reached for {what}: {error}") from error
