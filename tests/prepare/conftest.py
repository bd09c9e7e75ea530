import shutil
from functools import cache

import pytest

from tests.prepare.small_models import write_model
from tests.prepare.stage import Stage


@pytest.fixture(scope="session")
def model_with(tmp_path_factory):
    """Returns the folder of a model that has the named template. Tests must not change it."""
    return cache(lambda template: write_model(tmp_path_factory.mktemp(template), template))


@pytest.fixture
def stage(tmp_path, model_with):
    """Runs the stage, by default on a model with Qwen3's template."""
    return Stage(tmp_path, model_with("qwen3"))


@pytest.fixture
def own_model(stage):
    """Gives the stage a copy of its model, for the test to change."""
    stage.model = shutil.copytree(stage.model, stage.folder / "model")
    return stage.model
