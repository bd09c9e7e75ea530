"""Copies what the installed programs need from this Python's environment into lib/temper.

cmake/install.cmake calls this. Every file keeps its place relative to the others, since the
environment's libraries find each other through $ORIGIN.
"""

import compileall
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from importlib.metadata import Distribution, distribution
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT = Path(sys.prefix)
PYTHON = Path(sys.executable).resolve()
STDLIB = Path(sysconfig.get_path("stdlib"))
SITE = Path(sysconfig.get_path("purelib"))
STAGE_PACKAGES = ("boto3", "httpx", "huggingface_hub", "jinja2", "pyarrow", "tokenizers")
UNUSED_PACKAGES = ("site-packages", "config-*", "ensurepip", "idlelib", "test", "tkinter")
# readline would bring a library under the GPL.
UNUSED_FILES = ("*.pyc", "_curses*", "_tkinter*", "readline.*")
UNUSED_FOLDERS = {"__pycache__", "..", "include", "tests"}
# Larger files are linked, not copied, where the file system allows it.
LARGE_BYTES = 2**25
LAUNCHER = """#!/bin/sh
# Temper's own Python, which takes no packages or settings from the user's.
exec "$(dirname "$(readlink -f "$0")")/../lib/temper/{python}" -I -X utf8 "$@"
"""


def with_dependencies(names: Iterable[str]) -> list[Distribution]:
    found: dict[str, Distribution] = {}
    pending = [Requirement(name) for name in names]
    seen = set(pending)
    while pending:
        wanted = pending.pop()
        package = distribution(wanted.name)
        found[package.name] = package
        for need in map(Requirement, package.requires or []):
            extras = ("", *wanted.extras)
            if need not in seen and (
                not need.marker or any(need.marker.evaluate({"extra": e}) for e in extras)
            ):
                seen.add(need)
                pending.append(need)
    return list(found.values())


def files_of(package: Distribution) -> Iterator[Path]:
    return (SITE / file for file in package.files or [] if UNUSED_FOLDERS.isdisjoint(file.parts))


def torch_files() -> Iterator[Path]:
    """All of LibTorch's and CUDA's libraries, since they load each other by name at run time."""
    for package in with_dependencies(["torch"]):
        if package.name == "torch" or package.name.startswith("nvidia-"):
            for file in files_of(package):
                is_library = file.parent.name == "lib" and ".so" in file.suffixes
                if is_library or ".dist-info/" in str(file):
                    yield file


def stdlib_files() -> Iterator[Path]:
    for top in STDLIB.iterdir():
        if not any(map(top.match, UNUSED_PACKAGES)):
            for file in [top, *top.rglob("*")]:
                if file.is_file() and not any(map(file.match, UNUSED_FILES)):
                    yield file


def libraries_of(binaries: Iterable[Path]) -> set[Path]:
    listing = subprocess.check_output(["ldd", *binaries], text=True)
    found = (Path(os.path.normpath(path)) for path in re.findall(r"=> (/.+) \(0x", listing))
    return {path for path in found if path.parent == ENVIRONMENT / "lib"}


def copy(file: Path, target: Path, strip: bool) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)
    if strip:
        program = ENVIRONMENT / "bin/x86_64-conda-linux-gnu-strip"
        subprocess.run([program, "--strip-unneeded", "-o", target, file], check=True)
    elif file.stat().st_size > LARGE_BYTES and file.stat().st_dev == target.parent.stat().st_dev:
        target.hardlink_to(file)
    else:
        shutil.copy2(file, target)


def copy_licences(files: set[Path], folder: Path) -> None:
    """Those of the conda packages that the files came from. A wheel's are in its dist-info."""
    names = {str(file.relative_to(ENVIRONMENT)) for file in files}
    for record in (ENVIRONMENT / "conda-meta").glob("*.json"):
        package = json.loads(record.read_bytes())
        if not names.isdisjoint(package["files"]):
            target = folder / f"{package['name']}-{package['version']}"
            target.mkdir(parents=True, exist_ok=True)
            (target / "SPDX").write_text(f"{package.get('license', 'NOASSERTION')}\n")
            texts = Path(package.get("extracted_package_dir", ENVIRONMENT), "info/licenses")
            if texts.is_dir():
                shutil.copytree(texts, target, dirs_exist_ok=True)


def install_stage(prefix: Path, runtime: Path) -> None:
    site = runtime / SITE.relative_to(ENVIRONMENT)
    for stage in ("prepare", "deliver"):
        shutil.rmtree(site / stage, ignore_errors=True)
        shutil.copytree(
            ROOT / "worker" / stage, site / stage, ignore=shutil.ignore_patterns("__pycache__")
        )
    launcher = prefix / "bin/temper-python"
    launcher.write_text(LAUNCHER.format(python=PYTHON.relative_to(ENVIRONMENT)))
    launcher.chmod(0o755)
    # The tree is often read-only, where Python would compile every module at every start.
    compileall.compile_dir(runtime, quiet=2, stripdir=prefix, workers=0)


def main() -> None:
    component, prefix = sys.argv[1], Path(sys.argv[2]).resolve()
    runtime, binaries = prefix / "lib/temper", list(map(Path, sys.argv[3:]))
    plain: set[Path] = set()
    stripped: set[Path] = set()
    if component == "services":
        plain.update(stdlib_files(), torch_files())
        plain.update(*map(files_of, with_dependencies(STAGE_PACKAGES)))
        binaries += [PYTHON, *(file for file in plain if file.parent.name == "lib-dynload")]
        stripped.add(PYTHON)
    stripped |= libraries_of(binaries)
    for file in plain | stripped:
        copy(file, runtime / file.relative_to(ENVIRONMENT), strip=file in stripped)
    copy_licences(stripped, prefix / "share/temper/licences")
    if component == "services":
        install_stage(prefix, runtime)


if __name__ == "__main__":
    main()
