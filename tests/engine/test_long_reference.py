import pytest

from tests.support import long_reference
from tests.support.models import make_examples, make_model
from tests.support.ranks import DEFAULTS
from tests.support.reference import assert_close, train_reference


def test_the_reference_in_blocks_equals_plain_transformers(tmp_path, monkeypatch):
    monkeypatch.setattr(long_reference, "BLOCK", 32)
    model, examples = make_model(tmp_path), make_examples([75, 75])
    loss, gradients = long_reference.loss_and_gradients(model, examples, device="cpu")
    expected = train_reference(model, [examples], DEFAULTS["optimizer"])
    assert [loss] == pytest.approx(expected.losses, rel=1e-6)
    assert_close(gradients, expected.first_gradients)
