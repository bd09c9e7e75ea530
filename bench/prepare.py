"""Compares the prepare stage with the tokenizer alone, on generated chats of ultrachat's size.

./dev exec python bench/prepare.py [--chats N] [--model ID] [--template FILE] [--against FOLDER]
"""

import argparse
import contextlib
import importlib.util
import json
import math
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import batched, islice
from pathlib import Path
from typing import Any

import psutil
from transformers import AutoConfig, AutoTokenizer, Qwen2Tokenizer

ULTRACHAT_CHATS = 208_000
# With the template's tokens, the mean is about ultrachat's 1,250.
MEAN_TEXT_TOKENS = 1212
LOG_LENGTH_SIGMA = 0.45
SENTENCES = 100_000
TOKENS_PER_SENTENCE = 16
TURN_SECONDS = 3
BATCH_CHATS = 500
WORKER = Path(__file__).resolve().parents[1] / "worker"
REPEATS = 3


@dataclass
class Measure:
    seconds: float = 0
    cpu_seconds: float = 0
    peak_bytes: int = 0
    tokens: int = 0
    rows: int = 0


def generate_chats(tokenizer: Any, count: int) -> Iterator[dict[str, Any]]:
    """Sentences of the tokenizer's own words, with frequencies that follow Zipf's law."""
    rng = random.Random(0)
    pieces = (tokenizer.decode([id_]) for id_ in range(tokenizer.get_vocab_size()))
    words = [piece for piece in pieces if piece.startswith(" ") and piece[1:].isalpha()]
    weights = [1 / rank for rank in range(1, len(words) + 1)]
    stream = rng.choices(words, weights, k=SENTENCES * (TOKENS_PER_SENTENCE - 1))
    sentences = ["".join(part) + "." for part in batched(stream, TOKENS_PER_SENTENCE - 1)]
    mu = math.log(MEAN_TEXT_TOKENS) - LOG_LENGTH_SIGMA**2 / 2
    for _ in range(count):
        exchanges = rng.randint(2, 4)
        each = rng.lognormvariate(mu, LOG_LENGTH_SIGMA) / TOKENS_PER_SENTENCE / exchanges
        messages = [
            {"role": role, "content": "".join(rng.choices(sentences, k=round(each * share) or 1))}
            for role, share in [("user", 0.25), ("assistant", 0.75)] * exchanges
        ]
        yield {"messages": messages}


class TokenizerAlone:
    """Times only the calls to encode_batch, on the text of the messages, a batch at a time."""

    def __init__(self, tokenizer: Any, lines: Iterator[str]) -> None:
        self._tokenizer, self._lines = tokenizer, lines
        self.total = Measure()

    def take_turn(self) -> None:
        chats = (json.loads(line)["messages"] for line in islice(self._lines, BATCH_CHATS))
        texts = ["".join(message["content"] for message in chat) for chat in chats]
        start, cpu_start = time.perf_counter(), time.process_time()
        encodings = self._tokenizer.encode_batch(texts, add_special_tokens=False)
        self.total.seconds += time.perf_counter() - start
        self.total.cpu_seconds += time.process_time() - cpu_start
        self.total.rows += len(encodings)


def time_stage(
    request: dict[str, Any], folder: Path, rival: TokenizerAlone | None, package: Path
) -> Measure:
    """Times the whole process. Memory is the proportional set size of all its processes.

    The stage is stopped for each of the rival's turns, so that both meet the same load on the host.
    """
    (folder / "request.json").write_text(json.dumps(request))
    measure, before = Measure(), resource.getrusage(resource.RUSAGE_CHILDREN)
    start = time.perf_counter()
    with (folder / "request.json").open() as stdin, (folder / "events").open("w") as stdout:
        command = [sys.executable, "-m", "prepare"]
        env = os.environ | {"PYTHONPATH": str(package)}
        process = psutil.Popen(command, stdin=stdin, stdout=stdout, env=env, process_group=0)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            used = sum(p.memory_full_info().pss for p in [process, *process.children()])
            measure.peak_bytes = max(measure.peak_bytes, used)
        if rival and time.perf_counter() - start > TURN_SECONDS:
            os.killpg(process.pid, signal.SIGSTOP)
            measure.seconds += time.perf_counter() - start
            rival.take_turn()
            start = time.perf_counter()
            os.killpg(process.pid, signal.SIGCONT)
        time.sleep(0.25)
    measure.seconds += time.perf_counter() - start
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    measure.cpu_seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    last = json.loads((folder / "events").read_text().splitlines()[-1])
    if "inputs" not in last:
        sys.exit(f"the stage failed: {last}")
    summary = last["inputs"]["train"]["summary"]
    measure.rows, measure.tokens = int(summary["rows_kept"]), int(summary["tokens"])
    return measure


def default_template() -> Path:
    """Qwen3.8's, which is the slowest of the supported models' templates to render."""
    trl = importlib.util.find_spec("trl")
    assert trl and trl.origin
    return Path(trl.origin).parent / "chat_templates/qwen3_8.jinja"


def write_model(source: str, folder: Path) -> Any:
    """Gives the model's vocabulary Qwen's split rule, for which Qwen's templates are written.

    Under GPT-2's, the two newlines that end their generation prompt are one token alone and two
    before an answer, so that every turn would need an example of its own.
    """
    AutoConfig.from_pretrained(source).save_pretrained(folder)
    Qwen2Tokenizer.from_pretrained(source).save_pretrained(folder)
    return AutoTokenizer.from_pretrained(folder).backend_tokenizer


def compare(run: Callable[[Path], Measure], other: Path) -> None:
    """Takes turns, and keeps each one's least processor time, since load only ever adds to it."""
    turns = [[run(package) for package in (other, WORKER)] for _ in range(REPEATS)]
    best = [min(runs, key=lambda each: each.cpu_seconds) for runs in zip(*turns, strict=True)]
    for label, measure in zip((other, "this tree"), best, strict=True):
        print(f"{label}: {describe(measure)}")
    theirs, ours = (measure.tokens / measure.cpu_seconds for measure in best)
    print(f"tokens for each second of CPU time: {ours / theirs:.1%} of the other's")


def describe(run: Measure) -> str:
    return (
        f"{run.rows:,} chats, {run.tokens:,} tokens, {run.seconds:.1f} s, "
        f"{run.cpu_seconds:.1f} CPU s, {run.peak_bytes / 2**20:.0f} MiB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chats", type=int, default=ULTRACHAT_CHATS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--template", type=Path, default=default_template())
    parser.add_argument("--against", type=Path, help="another checkout's worker/, to compare with")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tokenizer, tenth = write_model(args.model, folder / "model"), args.chats // 10
        whole, part = folder / "whole.jsonl", folder / "tenth.jsonl"
        with whole.open("w") as file:
            file.writelines(json.dumps(c) + "\n" for c in generate_chats(tokenizer, args.chats))
        with whole.open() as source, part.open("w") as file:
            file.writelines(islice(source, tenth))

        def stage(path: Path, rival: TokenizerAlone | None = None, code: Path = WORKER) -> Measure:
            spec = {
                "model": {"source": str(folder / "model"), "random_init": True},
                "data": {"train": [str(path)], "template": str(args.template.absolute())},
            }
            request = {"spec": spec, "cache_dir": str(folder / "cache")}
            return time_stage(request, folder, rival, code)

        def uncached(code: Path) -> Measure:
            shutil.rmtree(folder / "cache", ignore_errors=True)
            return stage(whole, code=code)

        if args.against:
            compare(uncached, args.against.absolute())
            return

        with whole.open() as lines:
            rival = TokenizerAlone(tokenizer, lines)
            runs = {"a tenth": stage(part), "whole": stage(whole, rival), "repeat": stage(whole)}

    alone = rival.total
    if not alone.rows:
        sys.exit("the stage ended before the tokenizer's first turn; raise --chats")
    print(f"{len(os.sched_getaffinity(0))} cores")
    print(
        f"encode_batch: {alone.rows:,} chats, {alone.seconds:.1f} s, {alone.cpu_seconds:.1f} CPU s"
    )
    for label, run in runs.items():
        print(f"{label}: {describe(run)}")
    run = runs["whole"]
    scale = run.rows / alone.rows
    print(
        f"speed against encode_batch: {scale * alone.seconds / run.seconds:.0%} by wall time, "
        f"{scale * alone.cpu_seconds / run.cpu_seconds:.0%} by CPU time"
    )


if __name__ == "__main__":
    main()
