"""Reaches S3 as the job may: with its team's keys, or without teams as this host's user."""

import json
import os
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import boto3
from botocore import exceptions
from botocore.config import Config

from prepare.errors import JobError, PassingError

# An outage is waited out for this long, and then left to the controller's retries.
PATIENCE_SECONDS = 120.0
MAX_LISTED = 200_000
_URL = re.compile(r"s3://(?P<bucket>[A-Za-z0-9._-]+)(?:/(?P<key>.*))?", re.DOTALL)
_PASSING_CODES = {"RequestTimeout", "SlowDown", "BadDigest", "IncompleteBody"}
_CONFIG = Config(
    connect_timeout=10,
    read_timeout=60,
    retries={"mode": "standard", "total_max_attempts": 1},
    max_pool_connections=16,
    # Many stores besides Amazon's refuse the newer checksums.
    request_checksum_calculation="when_required",
)


class Missing(JobError):
    """The object is not there."""


@dataclass(frozen=True)
class Version:
    """What tells one content of an object from another."""

    etag: str
    size: int


def _connect(team: dict[str, Any] | None) -> Any:
    if team is None:
        return boto3.Session().client("s3", config=_CONFIG)
    # The library would otherwise take a profile, an endpoint or a role from the host.
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        if name != "AWS_CA_BUNDLE":
            del os.environ[name]
    os.environ["AWS_CONFIG_FILE"] = os.environ["AWS_SHARED_CREDENTIALS_FILE"] = os.devnull
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    session = boto3.Session(
        aws_access_key_id=team["access_key_id"],
        aws_secret_access_key=team["secret_access_key"],
        aws_session_token=team["session_token"] or None,
        region_name=team["region"],
    )
    return session.client("s3", endpoint_url=team["endpoint"] or None, config=_CONFIG)


class Bucket:
    """The bucket of `url`, whose `key` is the rest of it, without a last "/". Thread-safe.

    `waiting` is told why, whenever a call is about to be tried again.
    """

    def __init__(self, url: str, field: str, waiting: Callable[[str], None] | None = None) -> None:
        parts = _URL.fullmatch(url)
        key = (parts["key"] or "").removesuffix("/") if parts else ""
        # Some stores resolve these as a file system would, which leads out of a team's prefix.
        if not parts or (key and {"", ".", ".."}.intersection(key.split("/"))):
            raise JobError(f"{url} is not s3://BUCKET/PATH, with no empty, . or .. part", field)
        self.name, self.key, self.field = parts["bucket"], key, field
        self._waiting = waiting
        team = json.loads(os.environ["TEMPER_S3"]) if "TEMPER_S3" in os.environ else None
        self._keys = "the AWS_* settings" if team is None else "the team's keys"
        if team is not None and not any(
            f"{self.url(key)}/".startswith(f"{prefix}/") for prefix in team["prefixes"]
        ):
            allowed = ", ".join(team["prefixes"]) or "it has none"
            raise JobError(f"{url} is outside the team's S3 prefixes: {allowed}", field)
        try:
            self.client = _connect(team)
        except (exceptions.BotoCoreError, ValueError) as error:
            raise JobError(f"{url} cannot be reached with {self._keys}: {error}", field) from None

    def url(self, key: str) -> str:
        return f"s3://{self.name}/{key}".removesuffix("/")

    def under(self, name: str) -> str:
        """The key of a file in the folder that `key` names."""
        return f"{self.key}/{name}".removeprefix("/")

    def call(self, method: str, key: str, **arguments: Any) -> Any:
        """A method of the client that takes one object."""
        return self.persist(
            key, lambda: getattr(self.client, method)(Bucket=self.name, Key=key, **arguments)
        )

    def list(self, folder: str) -> Iterator[tuple[str, Version]]:
        """Every object under a folder, by its name relative to that."""
        prefix = f"{folder}/".removeprefix("/")
        arguments, listed = {"Bucket": self.name, "Prefix": prefix}, 0
        while True:
            page = self.persist(folder, lambda: self.client.list_objects_v2(**arguments))
            for item in page.get("Contents", []):
                if not item["Key"].endswith("/"):  # Consoles make such objects for folders.
                    yield item["Key"].removeprefix(prefix), Version(item["ETag"], item["Size"])
            if (listed := listed + len(page.get("Contents", []))) > MAX_LISTED:
                problem = f"holds more than {MAX_LISTED:,} objects; name a folder inside it"
                raise JobError(f"{self.url(folder)} {problem}", self.field)
            if not page["IsTruncated"]:
                return
            arguments["ContinuationToken"] = page["NextContinuationToken"]

    def persist[Result](self, key: str, action: Callable[[], Result]) -> Result:
        """Does something with an object or a folder, through an outage if there is a `waiting`."""
        last_try, pause = time.monotonic() + PATIENCE_SECONDS, 0.25
        while True:
            try:
                return action()
            except (exceptions.BotoCoreError, exceptions.ClientError) as error:
                explained = self._explain(error, self.url(key))
            if not self._waiting or isinstance(explained, JobError) or time.monotonic() > last_try:
                raise explained
            self._waiting(str(explained))
            time.sleep(pause := min(2 * pause, 5))

    def _explain(self, error: Exception, url: str) -> JobError | PassingError:
        """Never quotes the store's answer, which may repeat a key's id."""
        if isinstance(error, exceptions.NoCredentialsError | exceptions.PartialCredentialsError):
            advice = "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
            return JobError(f"{url} needs credentials; {advice}", self.field)
        if isinstance(error, exceptions.ParamValidationError | exceptions.SSLError):
            return JobError(f"{url} cannot be reached: {error}", self.field)
        if not isinstance(error, exceptions.ClientError):
            return PassingError(f"{url} cannot be reached: {type(error).__name__}")
        status = error.response["ResponseMetadata"]["HTTPStatusCode"]
        code = error.response.get("Error", {}).get("Code", str(status))
        if status >= 500 or status in (408, 429) or code in _PASSING_CODES:
            return PassingError(f"{url} cannot be reached: the store answered {code}")
        if code == "NoSuchUpload":  # No patience brings it back, but a new try starts another.
            raise PassingError(f"the store has dropped the upload of {url}")
        if code == "NoSuchBucket":
            return JobError(f'{url} does not exist: there is no bucket "{self.name}"', self.field)
        if status == 404:
            return Missing(f"{url} does not exist", self.field)
        if status == 412:
            return JobError(f"{url} was replaced while it was read; run the job again", self.field)
        if status in (401, 403):
            return JobError(f"{url} is denied to {self._keys} ({code})", self.field)
        return JobError(f"the store refuses {url} ({code})", self.field)
