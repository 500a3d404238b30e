"""`suggest` ports each pair with no rule written, and `compare` finds Tunix's rotary fault."""

import numpy as np
import pytest

from jaxdata import checkpoints
from tests.ports.more_pairs import MORE
from tests.ports.pairs import PAIRS, REAL, like_of, outputs
from tests.ports.rules import RULES

SOUND = {name: make for name, make in (PAIRS | MORE).items() if "as_shipped" not in name}


def assert_ports_by_itself(pair):
    like, trace = like_of(pair), checkpoints.record(pair.torch_model, *pair.args, **pair.kwargs)
    rules = checkpoints.suggest(trace, like, *pair.inputs)
    ours, theirs = outputs(pair, like, checkpoints.restore(trace, like, rules=rules))
    assert np.abs(ours - theirs).max() < 2e-5 * np.abs(theirs).max()
    return rules


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:Following NumPy automatic rank", "ignore:The trace cannot tell")
@pytest.mark.parametrize("name", SOUND)
def test_tiny_models(name):
    assert len(assert_ports_by_itself(SOUND[name]())) < 25


@pytest.mark.hub
def test_the_rules_of_a_trace_fit_the_published_files():
    pair = REAL["bert"]()
    rules, only_on_disk = assert_ports_by_itself(pair), ["embeddings.position_ids"]
    assert checkpoints.plan(pair.hub_id, like=like_of(pair), rules=rules, ignore=only_on_disk)


@pytest.mark.slow
@pytest.mark.parametrize("state", ["as_shipped", "fixed"])
def test_tunix_ignores_its_rotary_base(state):
    pair, rules = PAIRS[f"tunix_llama3_{state}"](), RULES["tunix_llama3_fixed"]
    trace = checkpoints.record(pair.torch_model, *pair.args)
    model = checkpoints.restore(trace, pair.make, rules=rules)
    report = checkpoints.compare(trace, model, *pair.inputs, rules=rules)
    if state == "fixed":
        assert report.ok
    else:
        assert report.first == "layers.0.attn.o_proj"
        assert "(rope_theta) is 1,000,000 here, and 500,000 in torch" in report.hint
