"""The two promises: what a release stored opens and resumes, and what it offered is still there.

Expected values are what the release itself printed and trained. store.py made the archives.
"""

import fcntl
import json
import re
import shutil
import tarfile

import pytest

import temper
from tests.released.stored import CONFIG, HERE, ROOT, STEPS, TEAM, WITH_EVALUATION, spec
from tests.support.cluster import Cluster, logged, run, weights
from tests.support.reference import assert_close, assert_identical
from tests.support.tools import ROOT as CHECKOUT

RELEASES = ["918e755"]


@pytest.fixture(scope="module", params=RELEASES)
def recorded(request):
    """Unpacks the release's archive. Runs on one host take turns, since it has a fixed place."""
    with ROOT.with_suffix(".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        shutil.rmtree(ROOT, ignore_errors=True)
        with tarfile.open(HERE / f"{request.param}.tar.xz") as archive:
            archive.extractall(ROOT, filter="data")
        yield json.loads((ROOT / "recorded.json").read_text())
        shutil.rmtree(ROOT)


@pytest.fixture(scope="module")
def controller(recorded):
    cluster = Cluster(ROOT / "cluster", CONFIG)
    yield cluster
    cluster.stop()


def assert_holds(now, then, where=""):
    """Fields may have been added, and `status` may be worded anew."""
    if isinstance(then, dict):
        for name in then.keys() - {"status"}:
            assert name in now, f"{where}.{name} is gone"
            assert_holds(now[name], then[name], f"{where}.{name}")
    elif isinstance(then, list):
        for index, (new, old) in enumerate(zip(now, then, strict=True)):
            assert_holds(new, old, f"{where}[{index}]")
    else:
        assert now == then, where


def saved_step(name):
    return max((int(path.name[5:]) for path in TEAM.glob(f"{name}/checkpoints/step-*")), default=0)


def assert_ends_as_unbroken(name):
    out, unbroken = TEAM / name, TEAM / "unbroken"
    assert logged(out, "step") == list(range(1, STEPS + 1))
    assert logged(out, "tokens") == logged(unbroken, "tokens")
    assert logged(out, "loss") == pytest.approx(logged(unbroken, "loss"), rel=1e-4)
    assert_close(weights(out / "model"), weights(unbroken / "model"))


def here(command, job, *flags):
    file = ROOT / "job.json"
    file.write_text(json.dumps(job))
    done = run("temper", command, file, "--json", "--cache-dir", ROOT / "new-cache", *flags)
    return json.loads(done.stdout)


def test_database_keeps_jobs_events_logs_and_tokens(controller, recorded):
    jobs, tokens = recorded["jobs"], recorded["tokens"]
    listed = controller.json("list", token=tokens["ci"])["jobs"]
    assert [job["id"] for job in listed] == [job["id"] for job in jobs.values()]
    for name in ("unbroken", "adapter", "failed"):
        assert_holds(controller.json("get", jobs[name]["id"]), jobs[name], name)
    for command in ("watch", "logs"):
        lines = controller.temper(command, jobs["adapter"]["id"], "--json").stdout.splitlines()
        assert_holds([json.loads(line) for line in lines], recorded[command], command)
    with pytest.raises(temper.Unauthenticated):
        controller.connect(tokens["revoked"]).team()


def test_paused_running_and_queued_jobs_go_on_from_where_they_were(controller, recorded):
    jobs = recorded["jobs"]
    saved = {name: saved_step(name) for name in ("paused", "running", "queued")}
    assert 0 < saved["paused"] < STEPS and 0 < saved["running"] < STEPS
    assert_holds(controller.json("get", jobs["paused"]["id"]), jobs["paused"])
    controller.add_worker(ranks=2)
    controller.client.resume(jobs["paused"]["id"], ranks=2)
    for name, step in saved.items():
        assert controller.wait(jobs[name]["id"]).attempts[-1].resumed_step == step
        assert_ends_as_unbroken(name)


def test_folder_that_was_stopped_with_ctrl_c_resumes(recorded):
    step = saved_step("stopped")
    assert 0 < step < STEPS
    assert here("train", spec("stopped"))["attempts"][0]["resumed_step"] == step
    assert_ends_as_unbroken("stopped")


def test_checkpoint_exports_the_model_that_the_release_did(recorded):
    here("export", spec("unbroken"), "--dir", ROOT / "exported")
    then = TEAM / "unbroken/model"
    assert_identical(weights(ROOT / "exported"), weights(then))
    for name in ("chat_template.jinja", "generation_config.json"):
        assert (ROOT / "exported" / name).read_text() == (then / name).read_text()


def test_adapter_trains_further(recorded):
    then = recorded["jobs"]["adapter"]
    job = here(
        "train", spec("further", data=WITH_EVALUATION, model={"adapter": then["adapter_dir"]})
    )
    first = job["progress"]["initial_eval_loss"]
    assert first == pytest.approx(then["progress"]["eval_loss"], rel=1e-5)
    assert first != pytest.approx(then["progress"]["initial_eval_loss"], rel=1e-4)


@pytest.mark.parametrize("release", RELEASES)
def test_api_has_only_grown(release):
    run("buf", "breaking", CHECKOUT / "proto", "--against", HERE / f"{release}.binpb")


def test_flags_and_metric_names_are_still_there(recorded):
    for command, flags in recorded["flags"].items():
        usage = run(*command.split(), "--help").stdout
        assert command.split()[-1] in usage
        assert set(flags) <= set(re.findall(r"--[\w-]+", usage)), command
    # tests/metrics holds the manual to what the daemons export.
    manual = (CHECKOUT / "docs/metrics.md").read_text()
    assert set(recorded["metrics"]) <= set(re.findall(r"temper_\w+", manual))
