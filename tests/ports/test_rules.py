"""Models with names and habits of their own agree with torch, and export to the same bits."""

import numpy as np
import pytest

from jaxdata import checkpoints
from tests.checkpoints.oracle import assert_bit_exact
from tests.ports.pairs import PAIRS, REAL, like_of, outputs
from tests.ports.rules import RULES


def port(pair, source, rules, destination):
    """Returns the largest difference, and the largest output."""
    like = like_of(pair)
    restored = checkpoints.restore(source, like, rules=rules)
    model, variables = (like, restored) if isinstance(like, tuple) else (restored, None)
    checkpoints.export(model, destination, like=source, rules=rules, variables=variables)
    assert_bit_exact(checkpoints.read(destination), checkpoints.read(source))
    ours, theirs = outputs(pair, like, restored)
    return np.abs(ours - theirs).max(), np.abs(theirs).max()


@pytest.mark.parametrize("name", RULES)
def test_tiny_models(name, tmp_path):
    pair = PAIRS[name]()
    pair.torch_model.save_pretrained(tmp_path / "original")
    difference, _ = port(pair, tmp_path / "original", RULES[name], tmp_path / "back")
    assert difference < 1e-4
    assert len(RULES[name]) <= 15


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize("name", REAL)
def test_real_models(name, tmp_path):
    pair = REAL[name]()
    difference, largest = port(pair, pair.hub_id, RULES[name], tmp_path / "back")
    print(f"{pair.hub_id}: {len(RULES[name])} rules, {difference:.1e} of {largest:.0f}")
    assert difference < 2e-5 * largest
