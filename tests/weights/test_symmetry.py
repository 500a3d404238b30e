"""Which groups are derived, and which axes are frozen."""

import json

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

from jaxdata import DataError, DataWarning, checkpoints, weights
from jaxdata.weights._symmetry import operations
from tests.weights.symmetric_models import IDS, IMAGES, MODELS, Mlp, X, distance, randomized

SIZES = {
    "mlp": [6, 8],
    "cnn": [2, 4, 5, 6],
    # The stream; and for each layer key heads, query heads, units of keys and of values, the MLP.
    "transformer": sorted([12, *2 * [2, 3, 5, 5, 16]]),
}


def assert_same_function(symmetry, model, x):
    other = symmetry.permute(model, jax.random.key(1))
    assert distance(model, other) > 0
    np.testing.assert_allclose(other(x), model(x), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_the_groups_are_those_found_by_reading(name):
    make, x = MODELS[name]
    symmetry = weights.symmetry(nnx.eval_shape(make), x)
    assert sorted(symmetry.sizes) == SIZES[name]
    assert "changed the results" not in repr(symmetry)
    assert_same_function(symmetry, randomized(make()), x)


def halves(x):
    gate, up = jnp.split(x, 2, -1)
    return nnx.silu(gate) * up


def normed_in_groups(x):
    return jax.nn.standardize(x.reshape(len(x), 2, 4)).reshape(x.shape)


@jax.custom_vjp
def custom(x):
    return jnp.tanh(x)


custom.defvjp(lambda x: (custom(x), None), lambda _, g: (g,))

BETWEEN = {
    "softmax": (nnx.softmax, 1, [8]),
    "remat": (jax.checkpoint(nnx.gelu), 1, [8]),
    "custom_vjp": (custom, 1, [8]),
    "a gate": (halves, 2, [4]),
    "maxout": (lambda x: x.reshape(len(x), 4, 2).max(-1), 2, [2, 4]),
    "a group norm": (normed_in_groups, 1, [2, 4]),
    "two activations": (lambda x: jnp.hstack([jnp.sin(x[:, :3]), jnp.cos(x[:, 3:])]), 1, [3, 5]),
    "a Gram matrix": (lambda x: ((y := x.reshape(-1, 2, 4)) @ y.mT).reshape(-1, 4), 2, [2, 4]),
    "a constant": (lambda x: x * np.arange(8)[None], 1, []),
    "a running sum": (lambda x: x.cumsum(-1), 1, []),
    "a sort": (jnp.sort, 1, []),
    "a flip": (lambda x: x + x[:, ::-1], 1, []),
    "a roll": (lambda x: x * jnp.roll(x, 1, -1), 1, []),
    "a Fourier transform": (lambda x: jnp.fft.fft(x).real, 1, []),
}


@pytest.mark.parametrize("name", BETWEEN)
def test_what_lies_between_two_layers(name):
    between, shrink, sizes = BETWEEN[name]
    model = randomized(Mlp(8, between=between, shrink=shrink))
    symmetry = weights.symmetry(model, X)
    assert sorted(symmetry.sizes) == sizes
    assert "changed the results" not in repr(symmetry)
    if sizes:
        assert_same_function(symmetry, model, X)


def test_the_table_gives_groups_and_reasons():
    turns = iter([nnx.relu, lambda x: jnp.fft.fft(x).real] * 9)
    lines = repr(weights.symmetry(Mlp(8, 6, between=lambda x: next(turns)(x)), X)).splitlines()
    assert lines[1].split(None, 2) == [
        "0",
        "8",
        "layers.0.bias:0, layers.0.kernel:1, layers.1.kernel:0",
    ]
    assert any("fft, for which there is no rule" in x and "layers.2.kernel:0" in x for x in lines)
    assert any("meets the input" in x and "layers.0.kernel:0" in x for x in lines)


def test_the_proof_drops_a_group_that_a_wrong_rule_lets_through(monkeypatch):
    monkeypatch.setitem(operations._RULES, "cumsum", operations._elementwise)
    model = Mlp(8, 6, between=lambda x: x.cumsum(-1) if x.shape[-1] == 6 else nnx.relu(x))
    symmetry = weights.symmetry(model, X)
    assert symmetry.sizes == (8,)
    assert "changed the results when it was permuted" in repr(symmetry)


class LinenNet(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.BatchNorm(use_running_average=True)(linen.Conv(4, (3, 3))(x))
        x = linen.MultiHeadAttention(2, qkv_features=6)(x.reshape(len(x), -1, 4))
        return linen.Dense(3)(x.mean(1))


def test_linen():
    net = LinenNet()
    variables = jax.tree.map(
        lambda x: np.random.default_rng(x.size).uniform(0.1, 1, x.shape).astype(np.float32),
        jax.eval_shape(net.init, jax.random.key(0), IMAGES),
    )
    for symmetry in weights.symmetry(net, IMAGES), weights.symmetry((net, variables), IMAGES):
        assert sorted(symmetry.sizes) == [2, 3, 3, 4, 4]
        other = symmetry.permute(variables, 0)
        assert jax.tree.structure(other) == jax.tree.structure(variables)
        np.testing.assert_allclose(net.apply(other, IMAGES), net.apply(variables, IMAGES), 1e-4)
    with pytest.raises(DataError, match=r"BatchNorm_0\.(mean|var)' is missing"):
        symmetry.permute({"params": variables["params"]}, 0)


def test_equinox():
    model = eqx.nn.MLP(5, 2, 7, 2, key=jax.random.key(0))
    symmetry = weights.symmetry(model, X[0])
    other = symmetry.permute(model, 0)
    assert symmetry.sizes == (7, 7)
    assert not np.array_equal(other.layers[0].weight, model.layers[0].weight)
    np.testing.assert_allclose(other(X[0]), model(X[0]), atol=1e-6)


def test_a_layer_that_the_call_leaves_out_is_named():
    model = Mlp(8)
    model.spare = nnx.Linear(8, 3, rngs=nnx.Rngs(0))
    with pytest.warns(DataWarning, match=r"does not use 2 .* spare\.bias"):
        weights.symmetry(model, X)


def test_a_model_that_gives_nan_proves_nothing():
    with pytest.raises(DataError, match="NaN"):
        weights.symmetry(Mlp(8, between=jnp.log), X)


def test_saving(tmp_path, command):
    model = randomized(MODELS["transformer"][0]())
    symmetry = weights.symmetry(model, IDS)
    symmetry.save(path := tmp_path / "symmetry.json")
    loaded = weights.load_symmetry(path)
    assert (loaded.fingerprint, repr(loaded)) == (symmetry.fingerprint, repr(symmetry))
    assert distance(loaded.permute(model, 3), symmetry.permute(model, 3)) == 0
    assert repr(symmetry) in str(command("inspect", path)[1])
    content = json.loads(path.read_text())
    path.write_text(json.dumps(content | {"version": 2}))
    with pytest.raises(DataError, match="version"):
        weights.load_symmetry(path)
    path.write_text(json.dumps(content | {"others": ["a"]}))
    with pytest.raises(DataError, match="checksum"):
        weights.load_symmetry(path)


class Positions(nnx.Module):
    def __init__(self):
        self.layers = Mlp(6).layers
        self.positions = nnx.Param(jnp.zeros((9, 6)))

    def __call__(self, x, key=None):
        x = x if key is None else x + jax.random.normal(key, x.shape)
        return self.layers[1](nnx.relu(self.layers[0](x) + self.positions[: len(x)]))


def test_rows_that_a_short_input_leaves_out_move_too():
    model = randomized(Positions())
    symmetry = weights.symmetry(model, X[:1], jax.random.key(0))
    assert symmetry.axes == (
        ("layers.0.bias:0", "layers.0.kernel:1", "layers.1.kernel:0", "positions:1"),
    )
    assert_same_function(symmetry, model, X)


@pytest.mark.filterwarnings("ignore:Following NumPy automatic rank")
@pytest.mark.parametrize("cell", [linen.GRUCell(4), linen.ConvLSTMCell(4, (2,))])
def test_one_step_of_a_recurrent_layer_is_doubted(cell):
    net, x = linen.Sequential([linen.RNN(cell), linen.Dense(2)]), IMAGES[:, :2]
    with pytest.warns(DataWarning, match="at least two steps"):
        weights.symmetry(net, x[:, :1] if isinstance(cell, linen.ConvLSTMCell) else X[:, None])
    assert weights.symmetry(net, x).sizes == (4,)


def test_a_flatten_with_no_rule_is_doubted():
    model = nnx.eval_shape(MODELS["cnn"][0])
    with pytest.warns(DataWarning, match=r"head\.weight follows a flatten"):
        weights.symmetry(model, IMAGES, rules={})
    weights.symmetry(model, IMAGES, rules={"head": checkpoints.flattened("head", (10, 3, 3))})


def test_scanned_layers_that_are_cast_keep_their_own_groups():
    def net(weights, x):
        def layer(x, own):
            return x + nnx.relu(x @ own["up"]) @ own["down"], None

        return jax.lax.scan(layer, x, jax.tree.map(lambda w: w.astype("f4"), weights))[0]

    stack = {"up": jnp.ones((3, 5, 9), jnp.bfloat16), "down": jnp.ones((3, 9, 5), jnp.bfloat16)}
    assert weights.symmetry(jax.tree_util.Partial(net, stack), X).sizes == (9, 9, 9)


def test_weights_that_only_torch_ties_stay_tied():
    torch = pytest.importorskip("torch")
    shapes = {"0": (8, 5), "1": (8, 8), "2": (8, 8), "3": (2, 8)}
    state = {f"layers.{n}.weight": torch.rand(shape) for n, shape in shapes.items()}
    state |= {f"layers.{n}.bias": torch.rand(shape[0]) for n, shape in shapes.items()}
    state["layers.2.weight"] = state["layers.1.weight"]
    symmetry = weights.symmetry(Mlp(8, 8, 8), X, like=state)
    other = symmetry.permute(state, 0)
    assert symmetry.sizes == (8,)
    assert torch.equal(other["layers.1.weight"], other["layers.2.weight"])


def test_names_that_fit_both_forms_go_by_the_form():
    class Net(nnx.Module):
        def __init__(self):
            self.a, self.b = (nnx.Dict(weight=nnx.Param(jnp.ones((5, 5)))) for _ in "ab")

        def __call__(self, x):
            return jnp.tanh(x @ self.a.weight[...]) @ self.b.weight[...]

    rules = {name: checkpoints.transpose(name) for name in ("a.weight", "b.weight")}
    symmetry, model = weights.symmetry(Net(), X, rules=rules), randomized(Net())
    state = {f"{n}.weight": np.asarray(getattr(model, n).weight[...]).T for n in "ab"}
    tokenizer = weights.fit([state], token_size=5)
    tokens = symmetry.permute(tokenizer.encode(state), 0, tokenizer=tokenizer)
    for other in symmetry.permute(state, 0), tokenizer.decode(tokens):
        results = np.tanh(X @ other["a.weight"].T) @ other["b.weight"].T
        np.testing.assert_allclose(results, model(X), atol=1e-5)
    assert_same_function(symmetry, model, X)
