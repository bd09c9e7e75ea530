"""JobService as grpcurl sees it, by reflection."""

import json
import signal
import subprocess

from tests.support.cluster import ENDLESS, environment, job_spec, logged, run, scrape

SERVICE = "temper.v1.JobService"


def call(cluster, method, **body):
    """Returns each message of the answer."""
    text = cluster.grpcurl(f"{SERVICE}/{method}", body=body).stdout
    return json.loads("[" + text.replace("}\n{", "},{") + "]")


def refusal(cluster, method, **body):
    return cluster.grpcurl(f"{SERVICE}/{method}", body=body, check=False).stderr


def wire_spec(*arguments, **options):
    return job_spec(*arguments, resources={"device": "DEVICE_CPU"}, **options)


def test_job_from_creation_to_deletion(make_cluster, small_model, tmp_path):
    cluster = make_cluster()
    assert SERVICE in cluster.grpcurl("list").stdout
    assert "SERVING" in cluster.grpcurl("grpc.health.v1.Health/Check").stdout
    (job,) = call(cluster, "CreateJob", spec=wire_spec(tmp_path, small_model))
    assert job["state"] == "JOB_STATE_PREPARING"

    events = call(cluster, "WatchJob", id=job["id"])
    states = [event["state"] for event in events if "previous_state" in event]
    assert states == [f"JOB_STATE_{s}" for s in ("PREPARING", "QUEUED", "RUNNING", "SUCCEEDED")]
    steps = [event for event in events if "step" in event]
    assert [event["step"]["loss"] for event in steps] == logged(tmp_path / "out", "loss")
    later = call(cluster, "WatchJob", id=job["id"], after_sequence=steps[1]["sequence"])
    assert [event for event in later if "step" in event] == steps[2:]

    (job,) = call(cluster, "GetJob", id=job["id"])
    assert job["model_dir"] == str(tmp_path / "out/model")
    assert [checkpoint["step"] for checkpoint in job["checkpoints"]] == [4]
    assert "FailedPrecondition" in refusal(cluster, "ResumeJob", id=job["id"])
    call(cluster, "DeleteJob", id=job["id"])
    assert "NotFound" in refusal(cluster, "GetJob", id=job["id"])
    assert (tmp_path / "out/model").exists()


def test_repeated_request_id_returns_the_first_job_also_after_a_restart(
    make_cluster, small_model, tmp_path
):
    cluster = make_cluster(workers=[])
    request = {"spec": wire_spec(tmp_path, small_model), "request_id": "nightly"}
    (first,) = call(cluster, "CreateJob", **request)
    assert first["status"] == "waiting for a worker to prepare it"
    assert call(cluster, "CreateJob", **request) == [first]
    cluster.restart()
    assert call(cluster, "CreateJob", **request) == [first]
    assert f"in use by {first['id']}" in refusal(cluster, "CreateJob", spec=request["spec"])


def test_pages_hold_each_job_once_while_more_arrive(make_cluster, small_model, tmp_path):
    cluster = make_cluster(workers=[])

    def create(number):
        return cluster.client.create(job_spec(tmp_path, small_model, out=f"out{number}")).id

    ids = [create(number) for number in range(5)]
    listed, token = [], ""
    for number in range(5, 8):
        (page,) = call(cluster, "ListJobs", page_size=2, page_token=token)
        listed += [job["id"] for job in page["jobs"]]
        token = page.get("next_page_token")
        create(number)
    assert listed == ids[::-1] and token is None
    assert "page_token" in refusal(cluster, "ListJobs", page_token="made up")
    assert len(list(cluster.client.list(page_size=3))) == 8
    assert len(cluster.json("list", "--limit=7", "--state=preparing")["jobs"]) == 7


def test_bad_spec_is_refused_with_its_field(make_cluster, small_model, tmp_path):
    cluster = make_cluster(workers=[])
    spec = wire_spec(tmp_path, small_model, data={"train": ["rows.jsonl"]})
    error = refusal(cluster, "CreateJob", spec=spec)
    assert "InvalidArgument" in error and "not an absolute path" in error
    assert '"field": "data.train"' in error


def test_backup_of_a_live_database_restores_its_jobs(make_cluster, small_model, tmp_path):
    cluster = make_cluster(workers=[])
    kept = cluster.client.create(job_spec(tmp_path, small_model))
    (tmp_path / "restored").mkdir()
    state = f"--state-dir={cluster.controller.folder}"
    run("temper-controller", state, f"--backup={tmp_path}/restored/temper.db")
    assert "another daemon" in run("temper-controller", state, check=False).stderr
    cluster.client.create(job_spec(tmp_path, small_model, out="later"))
    cluster.restart(state_dir=tmp_path / "restored")
    assert list(cluster.client.list()) == [kept]


def test_watcher_that_stops_reading_holds_nothing_up_and_misses_nothing(
    make_cluster, small_model, tmp_path
):
    cluster = make_cluster()
    job = cluster.client.create(job_spec(tmp_path, small_model, ENDLESS))
    command = ["temper", "watch", job.id, "--json", f"--controller={cluster.address}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment()) as watcher:
        watcher.stdout.readline()
        watcher.send_signal(signal.SIGSTOP)
        try:
            cluster.until(job, lambda job: job.progress.step >= 20)
            last_step = cluster.client.cancel(job).progress.step
        finally:
            watcher.send_signal(signal.SIGCONT)
        events = [json.loads(line) for line in watcher.stdout]
    assert [e["step"]["step"] for e in events if "step" in e] == list(range(1, last_step + 1))
    assert events[-1]["state"] == "JOB_STATE_CANCELLED" and watcher.returncode == 1
    assert ({"state": "cancelled"}, 1) in scrape(cluster.controller.metrics)["temper_jobs"]
