"""What a release stored, and the jobs with which it did."""

from pathlib import Path

from tests.support.cluster import job_spec

HERE = Path(__file__).parent
# A database and an output folder hold absolute paths, so an archive opens only where it was made.
ROOT = Path("/tmp/temper-stored")
TEAM = ROOT / "team"
CONFIG = {"version": 1, "teams": [{"name": "support", "folders": [str(TEAM)]}]}
STEPS = 12
WITH_EVALUATION = {"train": [str(TEAM / "chats.jsonl")], "eval_fraction": 0.25}


def spec(name, **sections):
    usual = {
        "data": {"train": [str(TEAM / "chats.jsonl")]},
        "training": {"epochs": 3, "tokens_per_micro_batch": 128, "micro_batches_per_step": 2},
        "output": {"checkpoint_every_steps": 2, "keep_checkpoints": 1},
    } | sections
    return job_spec(TEAM, TEAM / "model", STEPS, name, **usual) | {"name": name}
