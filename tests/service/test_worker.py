"""What a worker says about its jobs and its devices."""

from tests.service.test_local import write_rows
from tests.support.cluster import ENDLESS, eventually, job_spec, scrape
from tests.support.fake_gpus import FakeGpus, write_config

POOLS = {"weights", "gradients", "optimizer", "activations", "workspace", "runtime"}
POOLS |= {"weight_buffers", "gradient_buffers"}


def test_rank_0s_worker_counts_the_whole_jobs_real_tokens(
    make_cluster, small_model, disk, tmp_path
):
    # A step is two packs of 50 slots, each with 40 tokens and 15 targets.
    write_rows(
        tmp_path / "rows.jsonl", [{"input_ids": [7] * 40, "labels": [-100] * 25 + [7] * 15}] * 2
    )
    training = {"epochs": 999, "tokens_per_micro_batch": 50, "micro_batches_per_step": 2}
    cluster = make_cluster([1, 1], env=disk.env)
    spec = job_spec(tmp_path, small_model, 999, training=training, resources={"ranks": 2})
    job = cluster.until(cluster.client.create(spec), lambda job: job.progress.step > 1)
    by_name = {worker.flags["name"]: worker for worker in cluster.workers}
    first, second = (scrape(by_name[host.worker].metrics) for host in job.attempts[0].hosts)

    def figure(name):
        ((labels, value),) = first[f"temper_job_{name}"]
        assert labels == {"job_id": job.id}
        return value

    assert figure("tokens_total") == 80 * figure("step")
    assert figure("supervised_tokens_total") == 30 * figure("step")
    assert figure("fill_ratio") == 0.8
    assert figure("tokens_per_second") > 0 and figure("loss") > 0
    assert "temper_job_mfu_ratio" not in first, "a CPU has no known peak"
    assert not [name for name in second if name.startswith("temper_job")]
    for rank, series in enumerate((first, second)):
        labels = [labels for labels, _ in series["temper_rank_memory_bytes"]]
        assert {(label["rank"], label["pool"]) for label in labels} == {
            (str(rank), p) for p in POOLS
        }

    cluster.client.cancel(job)
    for worker in cluster.workers:
        eventually(lambda worker=worker: job.id not in str(scrape(worker.metrics)))


def test_gpu_with_a_fault_or_another_process_is_not_offered(make_cluster, tmp_path):
    cluster, gpus = make_cluster(workers=[]), FakeGpus(tmp_path / "gpus", 2)
    gpus.set(0, uncorrected_errors=1)
    gpus.set(1, processes=1)
    gpus.add_worker(cluster)
    assert cluster.temper("workers").stdout.count("not offered") == 2
    model = write_config(tmp_path / "model")
    spec = job_spec(tmp_path, None, ENDLESS, model=model, resources={"device": "auto"})
    job = cluster.until(cluster.client.create(spec), lambda job: job.status == "waiting for 1 GPU")
    assert not job.attempts

    gpus.set(1, processes=0)
    job = cluster.until(job, lambda job: job.attempts)
    assert job.attempts[0].hosts[0].devices == ["gpu1"]
