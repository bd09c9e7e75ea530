"""What is the SDK's alone. The other tests of the service use its remaining calls."""

import pickle
from pathlib import Path

import pytest

import temper
from tests.support.cluster import job_spec, logged


def test_upload_plan_create_wait_and_download(make_cluster, small_model, tmp_path, monkeypatch):
    (tmp_path / "team").mkdir()
    cluster = make_cluster(config={"teams": [{"name": "red", "folders": [tmp_path / "team"]}]})
    monkeypatch.setenv("TEMPER_CONTROLLER", cluster.address)
    monkeypatch.setenv("TEMPER_TOKEN", cluster.client.create_token("rosa", team="red"))
    monkeypatch.delenv("TEMPER_CA", raising=False)
    spec = job_spec(tmp_path / "laptop", small_model, data={"train": "*.jsonl"})
    spec["output"]["dir"] = "runs/first"
    monkeypatch.chdir(tmp_path / "laptop")

    with temper.Client() as client:
        large = bytes(range(256)) * 10_000
        (tmp_path / "large").write_bytes(large)
        copy = client.upload(tmp_path / "large")
        assert copy.startswith(f"{tmp_path}/team/uploads/") and Path(copy).read_bytes() == large

        plan = client.plan(spec)
        assert (plan.rows_kept, plan.steps) == (48, 4)
        assert [example.row for example in client.preview(plan.spec, rows=2)] == [1, 2]
        job = client.wait(client.create(spec))
        assert job.model_dir == f"{tmp_path}/team/runs/first/model"

        result = client.download(job, "result")
        assert logged(result, "step") == [1, 2, 3, 4]
        for file in Path(job.model_dir).iterdir():
            assert (result / "model" / file.name).read_bytes() == file.read_bytes()
        with pytest.raises(temper.AlreadyExists):
            client.download(job, "result")


@pytest.mark.parametrize(
    ("section", "fields", "cause"),
    [
        ("optimizer", {"learnig_rate": 1}, "did you mean optimizer.learning_rate"),
        ("optimizer", {"schedule": "step"}, "cosine, linear, constant"),
        ("training", {"epochs": "many"}, "many"),
        ("training", {"epochs": 0}, "must be from 1"),
        ("lora", {"rank": 0}, "1 or more"),
    ],
)
def test_exception_carries_the_field_at_fault(section, fields, cause, make_cluster, tmp_path):
    client = make_cluster(workers=[]).client
    with pytest.raises(temper.InvalidArgument, match=cause) as refusal:
        client.create(job_spec(tmp_path, tmp_path, **{section: fields}))
    assert refusal.value.field == f"{section}.{next(iter(fields))}"
    assert pickle.loads(pickle.dumps(refusal.value)).field == refusal.value.field


def test_wait_gives_up_in_time_and_tells_of_a_job_that_stopped_short(make_cluster, tmp_path):
    client = make_cluster(workers=[]).client
    job = client.create(job_spec(tmp_path, tmp_path))
    with pytest.raises(TimeoutError):
        client.wait(job, timeout=0.2)
    client.cancel(job)
    with pytest.raises(temper.JobFailed, match="is cancelled") as failure:
        client.wait(job)
    assert pickle.loads(pickle.dumps(failure.value)).job.id == job.id
