"""Jobs of several ranks, on one worker and on two."""

import pytest

from tests.service.test_local import write_rows
from tests.support.cluster import job_spec, logged
from tests.support.models import load_model, make_examples
from tests.support.reference import mean_loss


@pytest.mark.parametrize("workers", [[2], [3], [4], [1, 1], [2, 1], [2, 2]], ids=str)
def test_ranks_and_workers_do_not_change_the_result(workers, make_cluster, undisturbed, tmp_path):
    cluster = make_cluster(workers)
    spec = undisturbed.spec(tmp_path, resources={"ranks": sum(workers)})
    job = cluster.wait(cluster.client.create(spec))
    (attempt,) = job.attempts
    assert [len(host.devices) for host in attempt.hosts] == workers
    assert attempt.transport.gather_bytes_per_second > 0
    assert min(logged(tmp_path / "out", "tokens")) <= 32, "no step had a single pack"
    undisturbed.assert_matches(tmp_path / "out", exactly=False)


def test_three_training_packs_and_one_evaluation_pack_on_two_ranks(
    make_cluster, small_model, tmp_path
):
    held_out = make_examples([11, 12], seed=1)
    write_rows(tmp_path / "rows.jsonl", make_examples([30, 31, 32]))
    write_rows(tmp_path / "eval.jsonl", held_out)
    spec = job_spec(
        tmp_path,
        small_model,
        data={"eval": [tmp_path / "eval.jsonl"]},
        training={"micro_batches_per_step": 0},
        resources={"ranks": 2},
    )
    cluster = make_cluster([1, 1])
    job = cluster.wait(cluster.client.create(spec))
    tokens = logged(tmp_path / "out", "tokens")
    assert len(tokens) == 2 and sum(tokens) == 93
    expected = mean_loss(load_model(job.model_dir), held_out)
    assert job.progress.eval_loss == pytest.approx(expected, rel=1e-4)
