"""Writes the release archives and their checksums. `./dev package DIR` calls this."""

import hashlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

# Each archive's name, the components in it, its suffix and its compressor.
ARCHIVES = (
    ("temper-client", ["client"], "tar.gz", "gzip"),
    ("temper", ["client", "services"], "tar.zst", "zstd --threads=0"),
)


def main() -> None:
    folder, build = Path(sys.argv[1]).resolve(), Path(os.environ["TEMPER_BUILD_DIR"])
    folder.mkdir(parents=True, exist_ok=True)
    version = subprocess.check_output([build / "bin/temper", "--version"], text=True).strip()
    checksums = []
    for name, components, suffix, compressor in ARCHIVES:
        top = f"{name}-{version}"
        archive = folder / f"{top}-linux-x86_64.{suffix}"
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            for component in components:
                install = ["--install", str(build), "--component", component, "--prefix", top]
                subprocess.run(
                    ["cmake", *install], cwd=scratch, stdout=subprocess.DEVNULL, check=True
                )
            owner = ["--owner=0", "--group=0", "--numeric-owner", "--mode=go-w,a+rX"]
            subprocess.run(
                ["tar", "--sort=name", *owner, "-I", compressor, "-cf", archive, top],
                cwd=scratch,
                check=True,
            )
        with archive.open("rb") as file:
            checksums.append(f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {archive.name}\n")
        print(f"{archive}: {archive.stat().st_size / 2**20:,.0f} MiB")
    (folder / "SHA256SUMS").write_text("".join(checksums))


if __name__ == "__main__":
    main()
