"""`suggest` and `jaxdata port` on small twins. `tests/ports` has many more pairs."""

import functools

import numpy as np
import pytest
from flax import nnx

from jaxdata import DataError, DataWarning, checkpoints
from tests.checkpoints.proving import twins
from tests.checkpoints.proving.twins import CNN, IDS, Encoder, Scanned, encoder_rules, trace_of
from tests.helpers import DATA
from tests.optional import nn, torch

pytest.importorskip("torch")

HERE = "tests.checkpoints.proving.test_suggest"


def assert_same_port(rules, expected, like, name="Encoder"):
    ours, theirs = (checkpoints.plan(trace_of(name), like=like, rules=x) for x in (rules, expected))
    for one, other in zip(ours, theirs, strict=True):
        assert (one.source, one.target) == (other.source, other.target)
        assert one.tensor is None or (one.tensor.read() == other.tensor.read()).all()


@pytest.mark.slow
@pytest.mark.parametrize(("make", "blocks"), [(Encoder, "blocks.{i}"), (Scanned, "blocks")])
def test_a_trace_settles_q_against_k_and_a_norms_shift(make, blocks):
    rules = checkpoints.suggest(trace_of("Encoder"), make)
    assert_same_port(rules, encoder_rules(blocks), make)
    assert len(rules) < 12


def test_a_flattens_order_is_found():
    assert checkpoints.suggest(trace_of("Cnn"), twins.cnn_like()) == CNN


def test_rules_print_as_python_and_as_a_file(tmp_path):
    rules = checkpoints.suggest(trace_of("Encoder"), Encoder)
    rules.save(tmp_path / "rules.json")
    assert eval(repr(rules), vars(checkpoints).copy()) == rules
    assert checkpoints.load_rules(tmp_path / "rules.json") == rules


def test_names_that_mislead_do_not_decide():
    class Crossed(nnx.Module):
        def __init__(self):
            self.first, self.second = (nnx.Linear(4, 4, rngs=nnx.Rngs(0)) for _ in range(2))

        def __call__(self, x):
            return self.first(nnx.relu(self.second(x)))

    model = nn.Sequential()
    for name, layer in ("first", nn.Linear(4, 4)), ("act", nn.ReLU()), ("second", nn.Linear(4, 4)):
        model.add_module(name, layer)
    trace = checkpoints.record(model.eval(), torch.linspace(-2, 2, 12).reshape(3, 4))
    assert checkpoints.suggest(trace, Crossed) == {"first": "second", "second": "first"}


@pytest.mark.parametrize("end", [lambda a, b: (a, b), lambda a, b: a @ b.T])
def test_the_outputs_tell_two_heads_apart(end):
    assert checkpoints.suggest(*twins.two_heads(end, lambda a, b: end(b, a))) == {
        "a": "b",
        "b": "a",
    }


def test_a_fault_after_an_unflatten_is_not_blamed_on_its_layer():
    ends = lambda a, b: (a, b.reshape(3, 2, 1, 2)), lambda a, b: (a, -b.reshape(3, 2, 1, 2))
    with pytest.raises(checkpoints.UndecidedError, match="between b and the output"):
        checkpoints.suggest(*twins.two_heads(*ends))


def test_unused_tensors_are_ignored_and_a_new_head_is_kept():
    model = twins.torch_model("Encoder")
    model.pooler = nn.Linear(8, 8)
    trace = checkpoints.record(model, torch.tensor(IDS))
    assert checkpoints.suggest(trace, Encoder).ignore == ("pooler.*",)
    with pytest.raises(checkpoints.UndecidedError, match=r"'out' of shape \(8, 7\) fits no") as e:
        checkpoints.suggest(trace, functools.partial(Encoder, labels=7))
    assert e.value.rules["tok"] == "embed"
    rules = checkpoints.suggest(trace, functools.partial(Encoder, labels=7), keep=["out"])
    assert (rules.keep, set(rules.ignore)) == (("out",), {"head.*", "pooler.*"})


@pytest.mark.slow
def test_a_model_that_differs_gets_no_rules():
    with pytest.raises(DataError, match=r"first at blocks\.1\.wo") as error:
        checkpoints.suggest(trace_of("Encoder"), functools.partial(Encoder, scale=1.0))
    assert not error.value.comparison.ok


def test_a_slight_difference_is_a_warning():
    with pytest.warns(DataWarning, match="differs slightly.*epsilon is 1e-06"):
        rules = checkpoints.suggest(trace_of("Encoder"), functools.partial(Encoder, epsilon=1e-6))
    assert_same_port(rules, encoder_rules(), Encoder)


def test_untrained_weights_that_prove_nothing_are_named():
    class Norms(nnx.Module):
        def __init__(self):
            self.a, self.b = (nnx.LayerNorm(4, epsilon=1e-5, rngs=nnx.Rngs(0)) for _ in range(2))

        def __call__(self, x):
            return self.b(nnx.relu(self.a(x)))

    model = nn.Sequential(nn.LayerNorm(4), nn.ReLU(), nn.LayerNorm(4)).eval()
    trace = checkpoints.record(model, torch.linspace(-2, 2, 12).reshape(3, 4).square())
    assert checkpoints.suggest(trace, Norms) == {"a": "0", "b": "2"}


def test_without_a_trace_the_choices_that_rest_on_names_are_listed():
    state = trace_of("Encoder").state_dict
    with pytest.warns(DataWarning, match=r"names alone: .*blocks\.\{i\}\.wq.*1 \+ w"):
        rules = checkpoints.suggest(state, Encoder, IDS)
    assert_same_port(rules, encoder_rules(rms="layers.{i}.post"), Encoder)


def test_without_a_trace_names_that_say_nothing_leave_the_choice_open():
    state = {f"{name}.weight": np.eye(4, dtype="f4") for name in ("left", "right")}
    state["head.weight"] = np.ones((2, 4), "f4")

    def make():
        linear = functools.partial(nnx.Linear, 4, use_bias=False, rngs=nnx.Rngs(0))
        return nnx.Dict(a=linear(4), b=linear(4), c=linear(2))

    with pytest.raises(DataError, match="'a' is one of '(left|right)', '(left|right)'") as error:
        checkpoints.suggest(state, make)
    assert error.value.rules == {"c": "head"}


def unscaled():
    return Encoder(scale=1.0)


@pytest.fixture
def port(command, tmp_path):
    trace_of("Encoder").save(trace := tmp_path / "trace.safetensors")
    return functools.partial(command, "port", trace, "--output", tmp_path / "out", "--like")


def test_the_command_writes_rules_and_a_checkpoint(port, tmp_path):
    status, printed, _ = port(f"{HERE}:Encoder")
    assert status == 0
    assert "'tok': 'embed'" in printed
    assert "The models agree." in printed
    model = checkpoints.restore(tmp_path / "out/checkpoint", Encoder)
    assert checkpoints.compare(trace_of("Encoder"), model, rules=tmp_path / "out/rules.json")
    assert "--overwrite" in port(f"{HERE}:Encoder")[2]


def test_the_command_fails_if_the_models_differ(port, tmp_path):
    checkpoints.Rules(encoder_rules()).save(rules := tmp_path / "mine.json")
    status, printed, errors = port(f"{HERE}:unscaled", "--rules", rules)
    assert status == 1
    assert "The first to differ is blocks.1.wo." in printed
    assert "The models differ" in errors
    assert not (tmp_path / "out/checkpoint").exists()


def test_a_stored_trace_is_ported_without_torch():
    def make():
        layers = (nnx.Linear(2, 2, use_bias=False, rngs=nnx.Rngs(0)) for _ in range(2))
        return nnx.Sequential(next(layers), nnx.relu, next(layers))

    path, x = DATA / "trace_v1.safetensors", np.ones((1, 2), "f4")
    rules = checkpoints.suggest(path, make, x)
    model = checkpoints.restore(path, make, rules=rules)
    assert checkpoints.compare(path, model, x, rules=rules).ok
    model.layers[1] = nnx.silu
    assert "SiLU here, and ReLU" in checkpoints.compare(path, model, x, rules=rules).hint
