"""The seeded choices of which rows are held out, and how often each of the others is trained."""

import random
from collections import defaultdict
from collections.abc import Iterator
from itertools import repeat


class HoldOut:
    """Holds out a share of the rows, and keeps every copy of a row on the side of the first."""

    def __init__(self, fraction: float, seed: int, joins_copies: bool) -> None:
        self._choices = _sample(fraction, seed)
        self._joins_copies = joins_copies and fraction > 0
        self._trained, self._held_out = _DigestSet(), _DigestSet()
        self.copies_held_out = 0

    def takes(self, digest: bytes) -> bool:
        if not self._joins_copies:
            return next(self._choices)
        if digest in self._held_out:
            self.copies_held_out += 1
            return True
        if digest in self._trained:
            return False
        is_taken = next(self._choices)
        (self._held_out if is_taken else self._trained).add(digest)
        return is_taken


def repeats(weight: float, seed: int) -> Iterator[int]:
    """How often an epoch has each row, so that the mean is the weight."""
    whole, fraction = divmod(weight, 1)
    return (int(whole) + is_chosen for is_chosen in _sample(fraction, seed))


def _sample(fraction: float, seed: int) -> Iterator[bool]:
    """Picks one row from each run of about 1 / fraction, so the share is exact at any size."""
    if not fraction:
        yield from repeat(False)
    generator, start, runs = random.Random(seed), 0, 0
    while True:
        runs += 1
        end = round(min(runs / fraction, 2**62))
        chosen = start + int(generator.random() * (end - start))
        yield from (index == chosen for index in range(start, end))
        start = end


class _DigestSet:
    """Takes little more than a digest's own bytes for each, where a set takes ten times that."""

    def __init__(self) -> None:
        self._buckets: defaultdict[int, bytearray] = defaultdict(bytearray)

    def add(self, digest: bytes) -> None:
        self._buckets[_bucket_of(digest)] += digest

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._buckets.get(_bucket_of(digest), b"")


def _bucket_of(digest: bytes) -> int:
    return int.from_bytes(digest[:2]) >> 3
