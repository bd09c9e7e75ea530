"""`temper compare`, and whom `temper ui` answers."""

import http.client
import json
import os
import re
import subprocess
from urllib.parse import urlencode, urlsplit

import pytest

from bench.page.browser import serving
from tests.destinations.runs import recorded, tiny_spec
from tests.support.cluster import run


def ask(address, path="/api/jobs", method="GET", **headers):
    connection = http.client.HTTPConnection(urlsplit(address).netloc)
    connection.request(method, path, headers={n.replace("_", "-"): v for n, v in headers.items()})
    with connection.getresponse() as answer:
        return answer.status, answer.read().decode()


def cells(table):
    rows = (re.split(r"\s{2,}", line) for line in table.splitlines())
    return {row[0]: row[1:] for row in rows}


def test_compare_takes_jobs_folders_and_downloads(tmp_path, make_cluster):
    cluster = make_cluster(workers=[2])
    a = cluster.client.create(tiny_spec(tmp_path, 3, out="a") | {"name": "base"})
    other = {"optimizer": {"schedule": "linear"}, "data": {"eval_fraction": 0.25}}
    b = cluster.client.create(tiny_spec(tmp_path, 4, out="b", **other) | {"name": "base"})
    cluster.wait(a)
    fetched = cluster.client.download(cluster.wait(b), tmp_path / "fetched")
    last = [recorded(tmp_path / name, "loss")[-1][1] for name in "ab"]

    for runs in ((a.id, b.id), (tmp_path / "a", tmp_path / "b"), (a.id, fetched)):
        table = cells(cluster.temper("compare", *runs).stdout)
        assert [name for name in table if "." in name] == [
            "data.eval_fraction",
            "optimizer.schedule",
            "training.max_steps",
        ]
        assert table["optimizer.schedule"] == ["cosine", "linear"]
        assert table["State"] == ["succeeded"] * 2
        assert table["Last loss"] == [f"{loss:.4f}" for loss in last]
        assert table["Evaluation loss"] == ["-", f"{recorded(fetched, 'eval_loss')[-1][1]:.4f}"]
    answer = cluster.json("compare", a.id, b.id)
    assert [one["name"] for one in answer["runs"]] == [f"base ({a.id})", f"base ({b.id})"]
    assert {row["name"]: row["values"] for row in answer["figures"]}["loss"] == last

    # A folder of the first release has a report without a record of the job.
    (tmp_path / "b/report.html").write_text("<!DOCTYPE html>")
    for first in (a.id, tmp_path / "a"):
        table = cells(cluster.temper("compare", first, tmp_path / "b").stdout)
        assert table["optimizer.schedule"] == ["cosine", "linear"]
        assert "optimizer.learning_rate" not in table and "model.source" not in table
    assert "no job has the id" in cluster.temper("compare", a.id, "job-0", check=False).stderr


def test_compare_names_what_is_no_run_and_cannot_drive_the_terminal(tmp_path):
    folders = [tmp_path / "plain", tmp_path / "\x1b[2J"]
    for folder in folders:
        folder.mkdir()
        (folder / "metrics.jsonl").write_text(json.dumps({"step": 1, "\x1b[31m": 2}) + "\n")
    assert "\x1b" not in run("temper", "compare", *folders).stdout
    assert (
        "no job's output folder"
        in run("temper", "compare", folders[0], tmp_path, check=False).stderr
    )
    assert "is no folder" in run("temper", "compare", folders[0], "typo", check=False).stderr
    run("temper", "compare", folders[0], check=False)


def test_page_answers_only_reads_that_are_addressed_to_it(tmp_path):
    for name in ("shown/run", "other"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "metrics.jsonl").write_text('{"step": 1, "loss": 2}\n')
    with serving(tmp_path / "shown") as address:
        port = urlsplit(address).port
        for host in (f"127.0.0.1:{port}", f"localhost:{port}"):
            assert ask(address, Host=host, Origin=f"http://{host}")[0] == 200
        for host in (
            f"site.example:{port}",
            "127.0.0.1.site.example",
            "localhost.site.example",
            "",
        ):
            assert {ask(address, path, Host=host)[0] for path in ("/", "/api/jobs")} == {403}
        assert ask(address, Origin="http://site.example")[0] == 403
        assert ask(address, Sec_Fetch_Site="cross-site")[0] == 403
        assert ask(address, method="POST")[0] == ask(address, method="DELETE")[0] == 405
        for folder, status in (("shown/run", 200), ("other", 404), ("shown/../other", 404)):
            assert ask(address, "/api/run?" + urlencode({"id": tmp_path / folder}))[0] == status

        taken = run("temper", "ui", tmp_path, f"--listen=127.0.0.1:{port}", check=False)
        assert "choose another --listen" in taken.stderr
    assert "loopback" in run("temper", "ui", tmp_path, "--listen=0.0.0.0:0", check=False).stderr
    assert "TEMPER_CONTROLLER" in run("temper", "ui", check=False).stderr


@pytest.mark.skipif(os.geteuid() != 0, reason="needs to run a process as another user")
def test_page_refuses_the_hosts_other_users(tmp_path):
    with serving(tmp_path) as address:
        request = f"exec 3<>/dev/tcp/127.0.0.1/{urlsplit(address).port}; cat >&3; cat <&3"
        answer = subprocess.check_output(
            ["/bin/bash", "-c", request],
            input=b"GET /api/jobs HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n",
            user=65534,
            cwd="/",
        )
    assert answer.startswith(b"HTTP/1.1 403") and b"another user's" in answer
