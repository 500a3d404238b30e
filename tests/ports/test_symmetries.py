"""A state dict that is permuted in torch's form gives the same results in torch."""

import copy

import numpy as np
import pytest

from jaxdata import checkpoints, weights
from tests.optional import torch
from tests.ports.pairs import PAIRS, like_of
from tests.ports.rules import RULES
from tests.ports.test_proofs import SOUND

pytestmark = pytest.mark.filterwarnings("ignore:Following NumPy automatic rank")


def permuted_in_torch(pair, rules):
    like, model = like_of(pair), pair.torch_model
    state = copy.deepcopy(model.state_dict())
    symmetry = weights.symmetry(
        like[0] if isinstance(like, tuple) else like, *pair.inputs, rules=rules, like=state
    )
    assert "changed the results" not in repr(symmetry)
    expected = pair.output(model(*pair.args, **pair.kwargs))
    other = symmetry.permute(state, 0)
    assert list(other) == list(state)
    assert any(not torch.equal(other[name], state[name]) for name in state)
    model.load_state_dict(other)
    got = pair.output(model(*pair.args, **pair.kwargs))
    np.testing.assert_allclose(got, expected, atol=1e-4 * np.abs(expected).max())
    back = symmetry.align(other, state)
    assert [name for name in state if not torch.equal(back[name], state[name])] == []
    return symmetry


@pytest.mark.slow
def test_gpt2():
    sizes = permuted_in_torch(PAIRS["gpt2"](), RULES["gpt2"]).sizes
    assert sorted(sizes) == sorted([32, *3 * [4, 8, 8, 128]])


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:The trace cannot tell", "ignore:2 ignored.*pooler")
@pytest.mark.parametrize("name", SOUND)
def test_with_suggested_rules(name):
    pair = SOUND[name]()
    trace = checkpoints.record(pair.torch_model, *pair.args, **pair.kwargs)
    permuted_in_torch(pair, checkpoints.suggest(trace, like_of(pair), *pair.inputs))
