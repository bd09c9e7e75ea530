"""Programs, disks and files that a test can break."""

import os
import shlex
from pathlib import Path


class Breakable:
    """A program that can be made to die as it starts."""

    def __init__(self, path, program):
        self.path, self._mark = path, path.with_suffix(".broken")
        broken, real = shlex.quote(str(self._mark)), shlex.quote(program)
        path.write_text(
            f'#!/bin/sh\n[ -e {broken} ] && echo no library && exit 127\nexec {real} "$@"\n'
        )
        path.chmod(0o755)

    def spoil(self):
        self._mark.touch()

    def mend(self):
        self._mark.unlink(missing_ok=True)


class BadDisk:
    """For a daemon that is started with `env`. See tests/worker/bad_disk.cc."""

    def __init__(self, folder):
        self._control = folder / "bad-disk"
        library = Path(os.environ["TEMPER_BUILD_DIR"]) / "tests/worker/libbad_disk.so"
        assert library.exists()
        self.env = {"LD_PRELOAD": library, "BAD_DISK": self._control}

    def spoil(self, fault, path_piece):
        self._control.write_text(f"{fault} {path_piece}")

    def mend(self):
        self._control.unlink()


def damage(path, draw):
    """Removes, zeroes or cuts the file, or flips a bit of it. An open copy stays whole."""
    content = bytearray(path.read_bytes())
    harm = draw.choice(["remove", "zero", "cut", "flip"])
    if harm == "remove":
        return path.unlink()
    if harm == "flip":
        content[draw.randrange(len(content))] ^= 1
    draft = path.with_name(".damaged")
    draft.write_bytes(
        {"zero": bytes(len(content)), "cut": content[: len(content) // 2]}.get(harm, content)
    )
    draft.replace(path)
