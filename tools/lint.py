"""Runs every linter. `./dev lint [--fix] [PATH...]` calls this with the environment active."""

import argparse
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def run(*command: str | Path) -> bool:
    """Runs a linter, and shows its output only if it fails."""
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    if done.returncode:
        print(f"{done.stdout}{done.stderr}{command[0]} failed", flush=True)
    return done.returncode == 0


def source_files(paths: list[str]) -> list[str]:
    command = ["git", "ls-files", "--cached", "--others", "--exclude-standard", "--", *paths]
    names = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    return [name for name in names if (ROOT / name).exists()]


def is_shell_script(name: str) -> bool:
    with (ROOT / name).open("rb") as file:
        first = file.readline(100)
    return first.startswith(b"#!") and first.rstrip().endswith(b"sh")


def tidy(files: list[str]) -> bool:
    build = Path(os.environ["TEMPER_BUILD_DIR"])
    entries = json.loads((build / "compile_commands.json").read_text())
    compiled = {entry["file"] for entry in entries}
    # clang cannot read gcc's precompiled header, and without it a missing include is found.
    for entry in entries:
        entry["command"] = re.sub(r" -include \S+/cmake_pch\.hxx", "", entry["command"])
    (build / "tidy").mkdir(exist_ok=True)
    (build / "tidy/compile_commands.json").write_text(json.dumps(entries))
    units = [name for name in files if name.endswith(".cc") and str(ROOT / name) in compiled]
    options = [
        "--quiet",
        f"-p={build}/tidy",
        "--extra-arg=-Wno-error",
        "--extra-arg=-Wthread-safety",
    ]
    with ThreadPoolExecutor(int(os.environ.get("TEMPER_BUILD_JOBS", os.cpu_count() or 1))) as pool:
        results = list(pool.map(lambda name: run("clang-tidy", *options, name), units))
    return all(results)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fix", action="store_true", help="rewrite files where a linter can")
    parser.add_argument("--no-tidy", action="store_true", help="leave out clang-tidy, the slow one")
    parser.add_argument("paths", nargs="*", help="lint only these, relative to the repository")
    args = parser.parse_args()

    files = source_files(args.paths)
    native = [name for name in files if name.endswith((".cc", ".h", ".cu", ".cuh", ".js"))]
    python = [name for name in files if name.endswith(".py")]
    results = []
    if native:
        mode = ["-i"] if args.fix else ["--dry-run", "-Werror"]
        results.append(run("clang-format", *mode, *native))
    if python:
        fix = ["--fix"] if args.fix else []
        check = [] if args.fix else ["--check"]
        results.append(run("ruff", "format", "--force-exclude", *check, *python))
        results.append(run("ruff", "check", "--force-exclude", *fix, *python))
    if shell := [name for name in files if is_shell_script(name)]:
        results.append(run("shellcheck", *shell))
    if not args.paths:
        results.append(run("mypy"))
    if any(name.endswith(".proto") for name in files):
        results.append(run("buf", "lint", "proto"))
    if not args.no_tidy:
        results.append(tidy(native))
    print("lint passed" if all(results) else "lint failed")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
