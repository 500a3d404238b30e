"""Each fault is put into one layer of a sound port, and `compare` must name both."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxdata import DataError, DataWarning, checkpoints
from jaxdata.checkpoints import transpose
from tests.checkpoints.proving import twins
from tests.checkpoints.proving.twins import CNN, IDS, Encoder, Scanned, encoder_rules, trace_of
from tests.optional import torch

pytest.importorskip("torch")


def compare_encoder(make=Encoder, rules=None, **faults):
    trace, rules = trace_of("Encoder"), rules or encoder_rules()
    model = checkpoints.restore(trace, functools.partial(make, **faults), rules=rules)
    return checkpoints.compare(trace, model, rules=rules)


def compare_cnn(rules=CNN, **faults):
    like = twins.cnn_like(**faults)
    variables = checkpoints.restore(trace_of("Cnn"), like, rules=rules)
    return checkpoints.compare(trace_of("Cnn"), (like[0], variables), rules=rules)


def differing(report):
    return [each.path for each in report.layers if not each.ok]


def test_a_sound_port_agrees_in_every_layer():
    report = compare_encoder()
    assert (report.ok, report.first, report.hint) == (True, None, "")
    assert len(report.layers) == 3 * 9 + 3
    assert all(each.output_error < 1e-6 for each in report.layers)
    assert "blocks.2.w2    layers.2.down" in str(report)


@pytest.mark.parametrize(
    ("faults", "first", "hint"),
    [
        ({"epsilon": 1e-6}, "blocks.1.norm", "epsilon is 1e-06 here, and 1e-05 in torch"),
        ({"epsilon": 1e-2}, "blocks.1.norm", "epsilon is 0.01 here"),
        ({"approximate": True}, "blocks.1.w2", "tanh GELU (approximate=True) here, and exact"),
        ({"training": True}, "blocks.2.norm", "Dropout is in training mode"),
        ({"scale": 1.0}, "blocks.1.wo", "between blocks.1.wq, blocks.1.wk, blocks.1.wv and"),
    ],
)
def test_a_fault_in_the_model_blames_one_layer(faults, first, hint):
    report = compare_encoder(**faults)
    assert not report
    assert report.first == first
    assert hint in report.hint
    assert len(differing(report)) <= 1 + ("training" in faults)


@pytest.mark.parametrize(
    ("changes", "first", "hint"),
    [
        ({"wq": "layers.{i}.k", "wk": "layers.{i}.q"}, "wq", "blocks.0.wk are swapped"),
        ({"w1": "layers.{i}.up", "w3": "layers.{i}.gate"}, "w1", "blocks.0.w3 are swapped"),
        ({"wv": transpose("layers.{i}.v")}, "wv", "blocks.0.wv.kernel is transposed"),
        ({"rms": "layers.{i}.post"}, "rms", "torch multiplies by 1 + w"),
    ],
)
def test_a_fault_in_the_rules_is_named(changes, first, hint):
    report = compare_encoder(rules=encoder_rules(**changes))
    assert report.first == f"blocks.0.{first}"
    assert hint in report.hint


def test_scanned_layers_are_judged_one_by_one():
    trace, rules = trace_of("Encoder"), encoder_rules("blocks")
    model = checkpoints.restore(trace, Scanned, rules=rules)
    assert checkpoints.compare(trace, model, rules=rules).ok
    model.blocks.w3.bias[1] += 0.01
    report = checkpoints.compare(trace, model, rules=rules)
    assert differing(report) == [report.first] == ["blocks.w3[1]"]
    assert "does not have the values that the rules give it" in report.hint


def test_channels_last_agree_with_channels_first():
    report = compare_cnn()
    assert report.ok
    assert [each.torch_path for each in report.layers] == ["conv", "bn", "fc", ""]


@pytest.mark.parametrize(
    ("options", "first", "hint"),
    [
        ({"padding": "SAME"}, "a", "padding is [(0, 1), (0, 1)] here, and [(1, 1), (1, 1)]"),
        ({"training": True}, "b", "BatchNorm is in training mode"),
        ({"rules": CNN | {"c": "fc"}}, "c", "flattened('fc', (4, 3, 4))"),
    ],
)
def test_faults_of_a_cnn(options, first, hint):
    report = compare_cnn(**options)
    assert differing(report) == [report.first] == [first]
    assert hint in report.hint


def test_a_trace_made_in_training_mode_is_named_as_the_cause():
    with pytest.warns(DataWarning, match="training mode"):
        trace = checkpoints.record(twins.torch_model("Encoder").train(), torch.tensor(IDS))
    model = checkpoints.restore(trace, Encoder, rules=encoder_rules())
    report = checkpoints.compare(trace, model, rules=encoder_rules())
    assert "torch's layers.0.drop was in training mode" in report.hint


def test_tolerances_follow_the_dtype():
    trace = checkpoints.record(twins.torch_model("Encoder").bfloat16(), torch.tensor(IDS))

    def report(rules):
        model = checkpoints.restore(trace, Encoder, rules=rules)
        nnx.update(model, jax.tree.map(jnp.bfloat16, nnx.state(model, nnx.Param)))
        return checkpoints.compare(trace, model, rules=rules)

    sound = report(encoder_rules())
    assert sound.ok
    assert sound.error > 1e-4
    assert report(encoder_rules(wq="layers.{i}.k", wk="layers.{i}.q")).first == "blocks.0.wq"


def test_a_fault_after_the_last_layer_is_found():
    class Normalized(Encoder):
        def __call__(self, ids):
            return nnx.log_softmax(super().__call__(ids))

    report = compare_encoder(Normalized)
    assert report.first == "(output)"
    assert "between out and the output" in report.hint


def test_an_output_that_torch_does_not_have_proves_nothing():
    class Pooled(Encoder):
        def __call__(self, ids):
            return super().__call__(ids)[:1, 0]

    assert "cannot be compared" in compare_encoder(Pooled).hint


def test_nan_is_a_difference():
    trace, rules = trace_of("Encoder"), encoder_rules()
    model = checkpoints.restore(trace, Encoder, rules=rules)
    model.blocks[2].wo.bias[3] = np.nan
    assert checkpoints.compare(trace, model, rules=rules).first == "blocks.2.wo"


def test_the_model_is_left_as_it_was():
    trace, rules = trace_of("Encoder"), encoder_rules()
    model = checkpoints.restore(trace, lambda: Encoder(training=True), rules=rules)
    call = nnx.Linear.__call__
    checkpoints.compare(trace, model, rules=rules)
    assert model.blocks[1].drop.rngs.count[...] == 0
    assert nnx.Linear.__call__ is call


def test_what_cannot_be_compared_is_an_error():
    trace = trace_of("Encoder")
    with pytest.raises(DataError, match="does not fit the model"):
        checkpoints.compare(trace, Encoder())
    with pytest.raises(DataError, match="has no values"):
        checkpoints.compare(trace, nnx.eval_shape(Encoder), rules=encoder_rules())
    with pytest.raises(DataError, match="cannot be traced .* on these inputs"):
        checkpoints.compare(trace, Encoder(), IDS, IDS, rules=encoder_rules())


def two_heads(theirs, ours, rules=None):
    """Each side makes its result from the outputs of the same two layers."""
    return checkpoints.compare(*twins.two_heads(theirs, ours), rules=rules)


@pytest.mark.parametrize(
    ("theirs", "ours", "hint"),
    [
        (lambda a, b: (a, b), lambda a, b: (b, a), "the model returns '1'"),
        (lambda a, b: {"m": a, "s": b}, lambda a, b: {"s": a, "m": b}, "the model returns 'm'"),
        (lambda a, b: {"out": b.tanh(), "hidden": b}, lambda a, b: b, "the model returns 'hidden'"),
        (lambda a, b: (a + b).mean(0), lambda a, b: a, "cannot be compared"),
        (
            lambda a, b: (a, b.mean(0)),
            lambda a, b: (a, b.mean(1)),
            "the shape (3,), and torch's (4,)",
        ),
        (lambda a, b: a @ b.T, lambda a, b: b @ a.T, "in another order"),
        (lambda a, b: a + b, lambda a, b: (a + b).reshape(4, 3), "in another order"),
        (
            lambda a, b: (a + b).masked_fill(torch.arange(4) > 2, -1e9),
            lambda a, b: jnp.where(np.arange(4)[None] > 2, -1e9, a - b),
            "between a, b and the output",
        ),
    ],
)
def test_outputs_are_held_to_their_keys_and_axes(theirs, ours, hint):
    report = two_heads(theirs, ours)
    assert report.first == "(output)"
    assert hint in report.hint


def test_outputs_that_torch_lacks_are_listed():
    report = two_heads(lambda a, b: a + b, lambda a, b: ((a + b).T, a.sum()))
    assert (report.ok, report.unpaired) == (True, ["output 1"])


def test_a_new_head_hides_no_other_output():
    rules = checkpoints.Rules(keep=["b"])
    assert two_heads(lambda a, b: a.tanh(), lambda a, b: (jnp.tanh(a), b), rules).ok
    assert not two_heads(lambda a, b: a.tanh(), lambda a, b: (-a, b), rules).ok


def test_mixed_precision_is_no_fault_unless_the_tolerance_says_so():
    trace, model = twins.two_heads(lambda a, b: a, lambda a, b: jnp.float32(jnp.bfloat16(a)))
    assert checkpoints.compare(trace, model).ok
    assert not checkpoints.compare(trace, model, tolerance=1e-6).ok
