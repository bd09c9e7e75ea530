"""`temper ui`, and a Chromium to look at it."""

import contextlib
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

_FLAGS = [
    # It may look up no name, so it reaches nothing but loopback, whatever it or a page tries.
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-domain-reliability",
    "--no-pings",
]


@contextlib.contextmanager
def chromium() -> Iterator[Browser]:
    with sync_playwright() as playwright:
        program = shutil.which("chromium") or "chromium"
        with playwright.chromium.launch(executable_path=program, args=_FLAGS) as browser:
            yield browser


@contextlib.contextmanager
def serving(*arguments: str | Path, env: Mapping[str, str] | None = None) -> Iterator[str]:
    """Gives the page's address."""
    command = ["temper", "ui", "--listen=127.0.0.1:0", *map(str, arguments)]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        try:
            if not (address := next(process.stdout or iter(()), "").strip()):
                raise RuntimeError("temper ui did not start")
            yield address
        finally:
            process.terminate()
