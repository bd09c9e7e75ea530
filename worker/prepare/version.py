"""The versions of the rules by which rows become tokens.

A job that has saved anything keeps the version that it began with, since it could not resume on
other tokens. So a change to the tokens of any row, or to which rows are kept, needs a new version.
"""

import json
from enum import IntEnum
from pathlib import Path

from prepare.access import Access
from prepare.errors import JobError, quote


class Version(IntEnum):
    # Renders each chat whole, reads every split, and knows OpenAI's and ShareGPT's rows alone.
    V1 = 1
    # Trains each turn as it is served, obeys marks, keeps copies together and reads the dialects.
    V2 = 2


def version_for(output_dir: str, access: Access) -> Version:
    folder = Path(output_dir)
    record = folder / "temper.json"
    if not output_dir:
        return max(Version)
    access.check(record, "output.dir")
    results = [folder / "model", folder / "adapter", *folder.glob("checkpoints/step-*")]
    if not record.is_file() or not any(path.exists() for path in results):
        return max(Version)
    try:
        stored = json.loads(record.read_bytes()).get("preparation") or 1
    except (ValueError, AttributeError):
        # The engine says what is wrong with the folder.
        return max(Version)
    if stored not in list(Version):
        raise JobError(
            f"{record} has preparation version {quote(stored)}, and this Temper knows up to "
            f"{max(Version)}; use a newer one",
            "output.dir",
        )
    return Version(stored)


def learned_whole_chats(adapter: str, access: Access) -> bool:
    """Whether the adapter is of the format that only version 1's rules trained."""
    origin = Path(adapter) / "temper_adapter.json"
    if not adapter:
        return False
    access.check(origin, "model.adapter")
    try:
        return bool(json.loads(origin.read_bytes()).get("version") == 1)
    except (OSError, ValueError, AttributeError):
        # It is not Temper's, or the engine says what is wrong with it.
        return False
