"""The deployment files pass their validators, and agree with the programs."""

import json
import os
import re
import shutil
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from tests.support.cluster import run
from tests.support.tools import ROOT, needs

DEPLOY = ROOT / "deploy"
LEAST = {
    "image": {"repository": "temper"},
    "shared": {"claim": "shared"},
    "teams": [{"name": "search", "folders": ["/shared/search"], "quota": 16}],
    "insecure": True,
}
MOST = LEAST | {
    "insecure": False,
    "tlsSecret": "tls",
    "user": 1_234_567_890,
    "limits": {"max_active_jobs": 1_000_000},
    "image": {"repository": "temper", "tag": "7", "pullSecrets": [{"name": "registry"}]},
    "controller": {
        "storage": {"className": "ssd"},
        "hubTokensSecret": "hub",
        "filesSecret": "files",
    },
    "worker": {
        "replicas": 4,
        "hostNetwork": True,
        "rdma": {"resource": "rdma/hca"},
        "env": [{"name": "NCCL_IB_HCA", "value": "mlx5"}],
        "extraArgs": ["--prepare-slots=1"],
    },
}


def assert_accepted(program, *flags):
    """Every flag is parsed before --help is obeyed, except those that are unknown."""
    known = re.findall(r"--[\w-]+", run(program, *flags, "--help").stdout)
    assert {flag.partition("=")[0] for flag in flags if flag.startswith("--")} <= set(known)


def render(tmp_path, values, check=True):
    (tmp_path / "values.json").write_text(json.dumps(values))
    chart = DEPLOY / "helm/temper"
    done = run("helm", "template", "t", chart, "-f", tmp_path / "values.json", check=check)
    return (
        {each["kind"]: each for each in yaml.safe_load_all(done.stdout)} if check else done.stderr
    )


@pytest.mark.parametrize("values", [LEAST, MOST], ids=["least", "most"])
def test_chart_renders_valid_resources(tmp_path, make_cluster, values):
    resources = render(tmp_path, values)
    assert resources.keys() == {"ConfigMap", "Service", "StatefulSet", "Deployment"}
    for resource in resources.values():
        kubernetes_validate.validate(resource, "1.35", strict=True)
    for kind in ("StatefulSet", "Deployment"):
        spec = resources[kind]["spec"]
        pod = spec["template"]["spec"]
        (container,) = pod["containers"]
        assert_accepted(*container["command"], *container["args"])
        assert ("--insecure" in container["command"]) == values["insecure"]
        assert pod["securityContext"]["runAsUser"] == values.get("user", 10001)
        assert "fsGroup" not in pod["securityContext"]
        volumes = [volume["name"] for volume in pod["volumes"]]
        volumes += [claim["metadata"]["name"] for claim in spec.get("volumeClaimTemplates", [])]
        assert sorted(mount["name"] for mount in container["volumeMounts"]) == sorted(volumes)

    config = yaml.safe_load(resources["ConfigMap"]["data"]["controller.yaml"])
    assert bool(config.pop("tls", None)) != values["insecure"]
    assert make_cluster(workers=[], config=config).client.create_token("ann", team="search")


def test_chart_gives_workers_rdma_and_no_private_key(tmp_path):
    pod = render(tmp_path, MOST)["Deployment"]["spec"]["template"]["spec"]
    worker = pod["containers"][0]
    assert worker["resources"]["limits"] == {"nvidia.com/gpu": 8, "rdma/hca": 1}
    assert worker["securityContext"]["capabilities"] == {"drop": ["ALL"], "add": ["IPC_LOCK"]}
    tls = next(volume for volume in pod["volumes"] if volume["name"] == "tls")
    assert [item["key"] for item in tls["secret"]["items"]] == ["ca.crt"]
    check = pod["initContainers"][0]["command"]
    assert "LimitMEMLOCK" in run("prlimit", "--memlock=65536", *check, check=False).stdout


def test_chart_lets_root_lock_memory_and_can_do_without_root(tmp_path):
    pod = render(tmp_path, MOST | {"user": 0})["Deployment"]["spec"]["template"]["spec"]
    assert "initContainers" not in pod and not pod["securityContext"]["runAsNonRoot"]
    values = LEAST | {"controller": {"storage": {"useFsGroup": True}}}
    pod = render(tmp_path, values)["StatefulSet"]["spec"]["template"]["spec"]
    assert "initContainers" not in pod and pod["securityContext"]["fsGroup"] == 10001


@pytest.mark.parametrize(
    ("values", "name"),
    [
        ({"worker": {"gpu": 4}}, "gpu"),
        ({"insecure": "false"}, "insecure"),
        ({"teams": [{"name": "a", "folders": ["/shared/a"], "guaranteed": -1}]}, "guaranteed"),
    ],
)
def test_schema_names_a_wrong_value(tmp_path, values, name):
    assert name in render(tmp_path, LEAST | values, check=False)


@pytest.mark.parametrize("missing", LEAST)
def test_chart_names_a_value_that_is_missing(tmp_path, missing):
    values = {name: value for name, value in LEAST.items() if name != missing}
    assert re.search(rf"set .*{missing}", render(tmp_path, values, check=False))


def test_compose_file_is_valid_and_publishes_only_on_loopback():
    variables = {"TEMPER_SHARED": "/srv/temper", "GRAFANA_PASSWORD": "secret"}
    command = ["docker-compose", "-f", DEPLOY / "docker/compose.yaml", "config", "--format=json"]
    services = json.loads(run(*command, env=variables).stdout)["services"]
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    targets = (DEPLOY / "prometheus/prometheus.yml").read_text()
    for name in ("controller", "worker"):
        assert_accepted(*services[name]["command"])
        port = re.search(rf'"{name}:(\d+)"', targets)[1]
        assert f"--metrics-listen=0.0.0.0:{port}" in services[name]["command"]
    for name in ("prometheus", "grafana"):
        binds = [volume for volume in services[name]["volumes"] if volume["type"] == "bind"]
        assert binds and all(Path(volume["source"]).is_dir() for volume in binds)


def test_files_name_this_version():
    version = run("temper", "--version").stdout.strip()
    assert yaml.safe_load((DEPLOY / "helm/temper/Chart.yaml").read_text())["appVersion"] == version
    assert f"image: temper:{version}\n" in (DEPLOY / "docker/compose.yaml").read_text()


@needs("hadolint")
def test_dockerfile_passes_hadolint():
    assert run("hadolint", DEPLOY / "docker/Dockerfile").stdout == ""


@needs("systemd-analyze")
@pytest.mark.parametrize("program", ["temper-controller", "temper-worker"])
def test_unit_passes_verification(tmp_path, program):
    text = (DEPLOY / f"systemd/{program}.service").read_text()
    unit = tmp_path / f"{program}.service"
    unit.write_text(text.replace(f"/opt/temper/bin/{program}", os.fspath(shutil.which(program))))
    # A setting that systemd does not know is only a warning.
    assert unit.name not in run("systemd-analyze", "verify", unit).stderr
    assert_accepted(program, *re.findall(r"--[\w-]+=\S+", text))


@needs("promtool")
def test_alerts_pass_their_unit_tests():
    run("promtool", "check", "config", DEPLOY / "prometheus/prometheus.yml")
    cases = Path(__file__).with_name("alerts_test.yml")
    assert "SUCCESS" in run("promtool", "test", "rules", cases).stdout
    alerts = re.findall(r"alert: (\w+)", (DEPLOY / "prometheus/alerts.yml").read_text())
    assert set(re.findall(r"alertname: (\w+)", cases.read_text())) == set(alerts)
