import os
import re
from contextlib import ExitStack, closing
from unittest import mock

import pytest

from tests.support.cluster import make_cluster, small_model  # noqa: F401
from tests.support.servers import NO_CLOUD, Minio, Mlflow, Switch


@pytest.fixture(scope="module", autouse=True)
def no_cloud():
    """Whatever the tests start has none of the developer's own accounts."""
    own = ("AWS_", "MLFLOW_", "DATABRICKS_")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(own)}
    with mock.patch.dict(os.environ, kept | NO_CLOUD, clear=True):
        yield


@pytest.fixture(scope="module")
def minio(no_cloud, tmp_path_factory):
    with closing(Minio(tmp_path_factory.mktemp("minio"))) as server:
        yield server


@pytest.fixture
def bucket(minio, tmp_path):
    """The s3:// address of a new one."""
    name = re.sub(r"[^a-z0-9]", "-", tmp_path.name.lower())
    minio.client.create_bucket(Bucket=name)
    return f"s3://{name}"


@pytest.fixture(scope="module")
def mlflow(no_cloud, tmp_path_factory):
    with closing(Mlflow(tmp_path_factory.mktemp("mlflow"))) as server:
        yield server


@pytest.fixture
def switch_to():
    with ExitStack() as stack:
        yield lambda server: stack.enter_context(closing(Switch(server)))
