"""Profiles and adapters, on their way through a cluster."""

import json
import re

import pytest

from tests.support.cluster import ENDLESS, job_file, job_spec, logged


def test_profile_traces_a_running_job_without_restarting_it(make_cluster, small_model, tmp_path):
    cluster = make_cluster()
    job = cluster.client.create(job_spec(tmp_path, small_model, ENDLESS))
    assert "only a running job" in cluster.temper("profile", job.id, check=False).stderr
    cluster.until(job, lambda job: job.progress.step > 0)

    text = cluster.temper("profile", job.id, "-o", tmp_path / "trace.json").stdout
    assert re.search(r"CALLS  HOST OPERATION\n +\d+\.\d\d +[\d,]+  \w", text)
    assert "unfilled slots" in text and "Largest loss" in text
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]

    first = int(re.search(r"PART OF STEP (\d+)", text)[1])
    second = cluster.client.profile(job)
    assert second.step > first
    assert sum(part.seconds for part in second.parts) == pytest.approx(second.seconds, rel=0.01)
    job = cluster.until(job, lambda job: job.progress.step > second.step)
    assert len(job.attempts) == 1


def test_downloaded_adapter_is_uploaded_to_start_the_next_job(make_cluster, small_model, tmp_path):
    cluster = make_cluster()
    data = {"eval_fraction": 0.25}
    first = job_spec(tmp_path, small_model, data=data, lora={"rank": 4})
    job = cluster.wait(cluster.client.create(first))
    assert job.status == f"the adapter is in {tmp_path}/out/adapter" and not job.model_dir
    assert 0 < job.plan.trainable_parameters < job.plan.parameters
    assert job.progress.eval_loss == logged(tmp_path / "out", "eval_loss")[-1]
    cluster.temper("download", job.id, "-o", tmp_path / "copy")

    second = job_file(
        tmp_path, small_model, 1, "next", data=data, model={"adapter": "copy/adapter"}
    )
    later = cluster.wait(cluster.json("submit", second, "--upload")["id"])
    assert "/uploads/" in later.spec.model.adapter and later.spec.lora.rank == 4
    assert later.progress.initial_eval_loss == pytest.approx(job.progress.eval_loss, rel=1e-4)
    assert later.progress.initial_eval_loss != job.progress.initial_eval_loss
