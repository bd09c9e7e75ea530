"""`cmake --install` gives a tree that works wherever it is moved, with nothing of ./dev's."""

import json
import os
import re
import shutil
import subprocess
import sys

import pyarrow.parquet

from tests.prepare.small_models import VOCAB_SIZE, edit_json, write_model
from tests.prepare.stage import chat
from tests.support.cluster import logged, run
from tests.support.fake_gpus import write_config


def install_and_move(tmp_path, *options):
    run("cmake", "--install", os.environ["TEMPER_BUILD_DIR"], "--prefix", tmp_path / "a", *options)
    return (tmp_path / "a").rename(tmp_path / "moved here")


def foreign_libraries(*binaries):
    listing = subprocess.check_output(["ldd", *binaries], env={}, text=True)
    return re.findall(rf".*(?:{re.escape(sys.prefix)}|not found).*", listing)


def test_client_stands_alone(tmp_path):
    tree = install_and_move(tmp_path, "--component", "client")
    assert [program.name for program in (tree / "bin").iterdir()] == ["temper"]
    assert foreign_libraries(tree / "bin/temper") == []
    assert "submit" in run("env", "-i", tree / "bin/temper", "--help").stdout


def test_moved_tree_prepares_and_trains_chats(tmp_path):
    tree = install_and_move(tmp_path)
    programs = [path for path in (tree / "bin").iterdir() if path.name != "temper-python"]
    assert len(programs) == 4
    assert foreign_libraries(*programs, *tree.glob("lib/temper/lib/*/lib-dynload/*.so")) == []
    imports = (
        "import deliver.mirror, deliver.tracker, prepare.hub, prepare.s3, ssl, sys; print(sys.path)"
    )
    assert sys.prefix not in run(tree / "bin/temper-python", "-c", imports).stdout

    model = write_config(tmp_path / "model")
    config = json.loads((tmp_path / "model/config.json").read_text())
    write_model(tmp_path / "model", "llama3")
    edit_json(tmp_path / "model/config.json", **config | {"vocab_size": VOCAB_SIZE})
    table = pyarrow.Table.from_pylist([chat("What is six times seven?", "42")] * 4)
    pyarrow.parquet.write_table(table, tmp_path / "chats.parquet")
    job = {
        "model": model,
        "data": {"train": ["chats.parquet"]},
        "training": {"epochs": 3, "tokens_per_micro_batch": 256},
        "optimizer": {"learning_rate": 1e-2},
        "resources": {"device": "cpu"},
        "output": {"dir": "out"},
    }
    (tmp_path / "job.json").write_text(json.dumps(job))
    (tmp_path / "link").symlink_to(tree / "bin/temper")
    settings = [f"HOME={tmp_path}", "PATH=/usr/bin:/bin", "PYTHONHOME=/not/a/python"]
    run("env", "-i", *settings, tmp_path / "link", "train", tmp_path / "job.json")
    losses = logged(tmp_path / "out", "loss")
    assert losses[-1] < losses[0] - 1
    assert (tmp_path / "out/report.html").exists()
    shutil.rmtree(tree)
