"""The SDK as users install it, built with the environment's tools so as to need no network."""

import shutil
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.cluster import make_cluster, run  # noqa: F401

ROOT = Path(__file__).resolve().parents[2]
OFFLINE = ["--offline", "--no-cache", "--no-build-isolation", f"--python={sys.executable}"]


@pytest.fixture
def checkout(tmp_path):
    for folder in ("client/python", "proto"):
        generated = shutil.ignore_patterns("*_pb2.py*", "build", "__pycache__", "*.egg-info")
        shutil.copytree(ROOT / folder, tmp_path / "checkout" / folder, ignore=generated)
    return tmp_path / "checkout"


def assert_installs(requirement, cluster, folder):
    run("uv", "pip", "install", *OFFLINE, "--no-deps", f"--target={folder}/site", requirement)
    script = "import temper; print(temper.__file__, temper.Client().team().name)"
    env = {"PYTHONPATH": folder / "site", "TEMPER_CONTROLLER": cluster.address}
    printed = run(sys.executable, "-c", script, env=env, cwd=folder).stdout
    assert printed == f"{folder}/site/temper/__init__.py default\n"


def test_wheel_is_pure_and_typed(checkout, make_cluster, tmp_path):  # noqa: F811
    run("uv", "build", "--wheel", *OFFLINE, f"--out-dir={tmp_path}", checkout / "client/python")
    (wheel,) = tmp_path.glob("temper_client-*-py3-none-any.whl")
    assert {"temper/py.typed", "temper/v1/job_pb2.pyi"} <= set(zipfile.ZipFile(wheel).namelist())
    assert_installs(wheel, make_cluster(workers=[]), tmp_path)


def test_git_url(checkout, make_cluster, tmp_path):  # noqa: F811
    git = ["git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Add the SDK"]):
        run(*git, *command)
    url = f"git+{checkout.as_uri()}#subdirectory=client/python"
    assert_installs(url, make_cluster(workers=[]), tmp_path)
