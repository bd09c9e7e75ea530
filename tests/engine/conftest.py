import pytest

from tests.support.models import make_model


@pytest.fixture(scope="session")
def hybrid(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("hybrid"))


@pytest.fixture(scope="session")
def tied(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("tied"), tie_word_embeddings=True)
