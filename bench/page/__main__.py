"""Prints how long each view takes, from asking for it until Chromium has painted it.

Each try has a new `temper ui` and a new tab, so that no step or script is cached.
"""

import json
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlencode

from playwright.sync_api import Browser

import temper
from bench.daemons import free_address
from bench.page import crowd, long_run
from bench.page.browser import chromium, serving

TRIES = 5
# Two frames later, what the first selector found has been painted.
PAINTED = """(selector) => new Promise((resolve) => {
  const done = () => requestAnimationFrame(() => resolve(performance.now()));
  const wait = () => requestAnimationFrame(document.querySelector(selector) ? done : wait);
  wait();
})"""


def measure(browser: Browser, what: str, source: str | Path, view: str, selector: str) -> None:
    starts, draws = [], []
    for _ in range(TRIES):
        start = time.monotonic()
        with serving(source) as address:
            starts.append(time.monotonic() - start)
            with browser.new_page() as page:
                page.goto(address + view, wait_until="commit")
                draws.append(page.evaluate(PAINTED, selector) / 1000)
    print(
        f"{what:40} median {statistics.median(draws):.2f} s, at most {max(draws):.2f} s; "
        f"the command starts in {statistics.median(starts):.2f} s",
        flush=True,
    )


def main() -> None:
    with ExitStack() as stack:
        folder, api = Path(stack.enter_context(tempfile.TemporaryDirectory())), free_address()
        (folder / "controller.yaml").write_text(json.dumps(crowd.CONFIG))
        rank = long_run.write_program(folder / "rank")
        for name, flags in (
            ("controller", [f"--listen={api}", f"--config={folder}/controller.yaml"]),
            ("worker", [f"--controller={api}", "--cpu-ranks=1", f"--rank-program={rank}"]),
        ):
            flags += [f"--state-dir={folder / name}", "--metrics-listen=127.0.0.1:0"]
            flags += [f"--cache-dir={folder}/cache"] if name == "worker" else []
            daemon = subprocess.Popen([f"temper-{name}", *flags], stdout=subprocess.DEVNULL)
            stack.callback(stack.enter_context(daemon).terminate)
        job = crowd.fill(stack.enter_context(temper.Client(api, patience=60)), folder)
        long_run.write_metrics(folder / "out", crowd.STEPS)

        browser, cluster = stack.enter_context(chromium()), f"--controller={api}"
        measure(browser, f"{crowd.JOBS:,} jobs", cluster, "#jobs", "tbody tr")
        measure(browser, "A search among them", cluster, "#jobs?search=long", "tbody tr")
        measure(
            browser, f"{crowd.STEPS:,} steps, on a cluster", cluster, f"#run?id={job}", "canvas"
        )
        view = "#run?" + urlencode({"id": folder / "out"})
        measure(browser, f"{crowd.STEPS:,} steps, in a folder", folder / "out", view, "canvas")


if __name__ == "__main__":
    main()
