"""What `restore` reads from, and what it fills."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen, nnx, serialization
from flax.training.train_state import TrainState
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from jaxdata import DataError, DataWarning, checkpoints, weights
from jaxdata.checkpoints import transpose
from tests.checkpoints.oracle import assert_bit_exact, randomized
from tests.helpers import make_mesh
from tests.optional import nn, torch

pytestmark = pytest.mark.filterwarnings("ignore:Following NumPy automatic rank promotion")
RNG = np.random.default_rng(0)
STATE = {
    "fc.weight": RNG.normal(size=(4, 4)).astype("f4"),
    "fc.bias": RNG.normal(size=4).astype("f4"),
}
X = RNG.normal(size=(3, 4)).astype("f4")
EXPECTED = X @ STATE["fc.weight"].T + STATE["fc.bias"]


class Net(nnx.Module):
    def __init__(self, **extras):
        self.fc = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
        for name, make in extras.items():
            setattr(self, name, make())


def test_a_state_dict_is_copied_and_may_be_bfloat16():
    twin = nn.ModuleDict({"fc": nn.Linear(4, 4, dtype=torch.bfloat16), "big": nn.Embedding(64, 64)})
    like = {"fc": nnx.eval_shape(Net).fc, "big": {"weight": np.zeros((64, 64), "f4")}}
    before = {name: x.float().numpy().copy() for name, x in twin.state_dict().items()}
    model = checkpoints.restore(twin.state_dict(), like)
    randomized(twin)
    np.testing.assert_array_equal(model["fc"].kernel[...], before["fc.weight"].T)
    np.testing.assert_array_equal(model["big"]["weight"], before["big.weight"])


def test_decoded_tokens_run_under_jit_vmap_and_grad():
    states = [STATE, jax.tree.map(lambda x: 2 * x, STATE)]
    tokenizer, like = weights.fit(states, token_size=8), nnx.eval_shape(Net)
    tokens = jnp.stack([tokenizer.encode(each) for each in states])

    def run(tokens):
        return checkpoints.restore(tokenizer.decode(tokens), like).fc(X)

    np.testing.assert_allclose(jax.jit(jax.vmap(run))(tokens), [EXPECTED, 2 * EXPECTED], atol=1e-5)
    gradient = jax.grad(lambda state: checkpoints.restore(state, like).fc(X)[0, 1])(STATE)
    np.testing.assert_allclose(gradient["fc.weight"], np.outer(np.eye(4)[1], X[0]))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_shardings_hold_under_jit(axis_type):
    with jax.set_mesh(make_mesh((4, 2), axis_type)):
        spec = {"out_sharding": ("model", "data")}
        like = nnx.eval_shape(lambda: nnx.Linear(4, 4, kernel_metadata=spec, rngs=nnx.Rngs(0)))
        model = jax.jit(lambda state: checkpoints.restore(state, like, key="fc"))(STATE)
    assert model.kernel[...].sharding.spec == P("model", "data")


def channels(layer, x):
    return layer(x[None])[0]


def recurrent(layer, x):
    state = layer(x[0], (x[1], x[2]) if isinstance(layer, nn.LSTMCell) else x[1])
    return state[0] if isinstance(state, tuple) else state


KEY = {"key": jax.random.key(0)}
EQUINOX = {  # The torch layer and its call, the Equinox layer and its call, and the input's shape.
    "sequential": lambda: (
        (nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.LayerNorm(4)), channels),
        (
            lambda: eqx.nn.Sequential(
                [eqx.nn.Linear(4, 4, **KEY), eqx.nn.Lambda(jax.nn.relu), eqx.nn.LayerNorm(4)]
            ),
            None,
        ),
        (4,),
    ),
    "conv": lambda: (
        (nn.Conv2d(4, 4, 2), channels),
        (lambda: eqx.nn.Conv2d(4, 4, 2, **KEY), None),
        (4, 4, 4),
    ),
    "transposed": lambda: (
        (nn.ConvTranspose2d(4, 4, 2, 2, groups=2), channels),
        (lambda: eqx.nn.ConvTranspose2d(4, 4, 2, 2, groups=2, **KEY), None),
        (4, 3, 3),
    ),
    "attention": lambda: (
        (nn.MultiheadAttention(4, 2, bias=False), lambda layer, x: layer(x, x, x)[0]),
        (lambda: eqx.nn.MultiheadAttention(2, 4, **KEY), lambda layer, x: layer(x, x, x)),
        (4, 4),
    ),
    "gru": lambda: (
        (nn.GRUCell(4, 4), recurrent),
        (lambda: eqx.nn.GRUCell(4, 4, **KEY), lambda f, x: f(x[0], x[1])),
        (3, 4),
    ),
    "lstm": lambda: (
        (nn.LSTMCell(4, 4), recurrent),
        (lambda: eqx.nn.LSTMCell(4, 4, **KEY), lambda f, x: f(x[0], (x[1], x[2]))[0]),
        (3, 4),
    ),
    "batch norm": lambda: (
        (nn.BatchNorm1d(4), channels),
        (
            lambda: eqx.nn.BatchNorm(4, "b", mode="batch", inference=True),
            lambda f, x: f(x, eqx.nn.State(f))[0],
        ),
        (4,),
    ),
}


@pytest.mark.parametrize("name", EQUINOX)
def test_equinox_layers(name, tmp_path):
    (twin, call_twin), (make, call), shape = EQUINOX[name]()
    state, x = randomized(twin).state_dict(), RNG.normal(size=shape).astype("f4")
    model = checkpoints.restore(state, eqx.filter_eval_shape(make))
    output = call(model, jnp.asarray(x)) if call else model(jnp.asarray(x))
    np.testing.assert_allclose(output, call_twin(twin, torch.tensor(x)).detach(), atol=1e-5)
    checkpoints.export(model, tmp_path / "a.pt", like=state, variables=eqx.nn.State(model))
    assert_bit_exact(torch.load(tmp_path / "a.pt"), state)


def test_an_annotated_linen_model_under_a_mesh():
    init = linen.with_partitioning(linen.initializers.zeros, (None, "x"))
    like = linen.Dense(8, use_bias=False, kernel_init=init), np.ones(4)
    with jax.set_mesh(jax.sharding.Mesh(jax.devices(), "x")):
        variables = checkpoints.restore({"weight": np.ones((8, 4), "f4")}, like)
    assert variables["params"]["kernel"].sharding.spec == jax.P(None, "x")


@pytest.mark.parametrize(
    ("kind", "make"),
    [
        ("RNN", lambda: nnx.RNN(nnx.SimpleCell(4, 4, rngs=nnx.Rngs(0)))),
        ("GRU", lambda: nnx.RNN(nnx.GRUCell(4, 4, rngs=nnx.Rngs(0)))),
        (
            "LSTM",
            lambda: nnx.Bidirectional(
                *(nnx.RNN(nnx.LSTMCell(4, 4, rngs=nnx.Rngs(0))) for _ in "fb")
            ),
        ),
    ],
)
def test_recurrent_layers_export_under_torchs_names(kind, make, tmp_path):
    twin = randomized(getattr(nn, kind)(4, 4, batch_first=True, bidirectional=kind == "LSTM"))
    if kind == "GRU":
        twin.bias_hh_l0.data[8:] = 0
    expected = twin(x := torch.tensor(X[None]))[0].detach()
    model = checkpoints.restore(twin.state_dict(), make)
    np.testing.assert_allclose(model(X[None]), expected, atol=1e-5)
    checkpoints.export(model, tmp_path / "a.pt")
    randomized(twin, seed=1).load_state_dict(torch.load(tmp_path / "a.pt"))
    np.testing.assert_allclose(twin(x)[0].detach(), expected, atol=1e-5)


def head():
    return nnx.Linear(4, 2, rngs=nnx.Rngs(7))


def test_keep_makes_a_new_head_and_export_writes_it(tmp_path):
    state = STATE | {"head.weight": np.ones((9, 4), "f4"), "head.bias": np.ones(9, "f4")}
    with pytest.raises(DataError, match="keep for a new head"):
        checkpoints.restore(state, Net(head=head))
    for like in Net(head=head), lambda: Net(head=head):
        model = checkpoints.restore(state, like, keep="head")
        np.testing.assert_allclose(model.head.kernel[...], head().kernel[...], rtol=1e-5)
        np.testing.assert_allclose(model.fc(X), EXPECTED, atol=1e-5)
    checkpoints.export(model, tmp_path / "a.pt", like=state, keep="head")
    new = {"head.weight": model.head.kernel[...].T, "head.bias": model.head.bias[...]}
    assert_bit_exact(checkpoints.read(tmp_path / "a.pt"), STATE | new)
    with pytest.raises(DataError, match="is abstract and has no values to keep"):
        checkpoints.restore(state, nnx.eval_shape(lambda: Net(head=head)), keep="head")
    with pytest.raises(DataError, match="matches no parameter"):
        checkpoints.restore(STATE, Net(), keep="haed")


def test_keep_initializes_what_a_linen_model_lacks():
    module = linen.Sequential([linen.Dense(4), linen.Dense(2)])
    variables = checkpoints.restore(STATE, (module, X), rules={"layers_0": "fc"}, keep="layers_1")
    assert variables["params"]["layers_1"]["kernel"].std() > 0.1


def test_each_dropout_draws_its_own_mask_and_follows_rngs():
    def make():
        rngs = nnx.Rngs(0)
        stacked = lambda: nnx.vmap(lambda r: nnx.Dropout(0.5, rngs=r))(rngs.split(2))  # noqa: E731
        return Net(
            a=lambda: nnx.Dropout(0.5, rngs=rngs), b=lambda: nnx.Dropout(0.5, rngs=rngs), c=stacked
        )

    def masks(like, **options):
        model, ones = checkpoints.restore(STATE, like, **options), jnp.ones(64)
        drawn = model.a(ones), model.b(ones), *nnx.vmap(lambda layer: layer(ones))(model.c)
        return [np.asarray(each).tobytes() for each in drawn]

    abstract = nnx.eval_shape(make)
    assert len({*masks(abstract), *masks(abstract, rngs=nnx.Rngs(1)), *masks(make(), rngs=2)}) == 12
    assert masks(make) == masks(make())


def test_constants_are_computed_or_pointed_out():
    def make():
        return Net(table=lambda: nnx.Cache(jnp.arange(3.0)), loose=lambda: jnp.arange(2.0))

    model = checkpoints.restore(STATE, make, keep="loose")
    assert (model.table[...].tolist(), model.loose.tolist()) == ([0, 1, 2], [0, 1])
    abstract = nnx.eval_shape(make)
    with pytest.raises(DataError, match="Missing from the checkpoint:\n  loose"):
        checkpoints.restore(STATE, abstract)
    with pytest.warns(DataWarning, match="such as table, are filled with zeros"):
        model = checkpoints.restore(STATE | {"loose": np.ones(2)}, abstract)
    assert model.loose.tolist() == [1, 1]


class Twin(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.Dense(4, name="fc")(x)


def flax_trees():
    params = {"fc": {"kernel": STATE["fc.weight"].T, "bias": STATE["fc.bias"]}}
    model = checkpoints.restore(STATE, Net)
    optimizer = nnx.Optimizer(model, optax.adam(1), wrt=nnx.Param)
    return {
        "train state": TrainState.create(apply_fn=None, params=params, tx=optax.adam(1)),
        "of variables": TrainState.create(
            apply_fn=None, params={"params": params}, tx=optax.sgd(1, 1)
        ),
        "nnx": {"model": nnx.state(model), "optimizer": nnx.state(optimizer), "step": 3},
    }


@pytest.mark.parametrize("name", ["train state", "of variables", "nnx"])
def test_the_model_is_found_in_a_flax_training_state(tmp_path, name):
    tree, paths = flax_trees()[name], [tmp_path / "run"]
    with ocp.StandardCheckpointer() as saver:
        saver.save(paths[0], tree)
    if name != "nnx":
        paths.append(tmp_path / "state.msgpack")
        paths[1].write_bytes(serialization.to_bytes(tree))
    for path in paths:
        np.testing.assert_allclose(checkpoints.restore(path, Net).fc(X), EXPECTED, atol=1e-5)
        variables = checkpoints.restore(path, (Twin(), X))
        np.testing.assert_allclose(Twin().apply(variables, X), EXPECTED, atol=1e-5)


def test_two_sets_of_flax_weights_need_a_key():
    params = flax_trees()["train state"].params
    tree = {"params": jax.tree.map(np.zeros_like, params), "ema_params": params}
    with pytest.raises(DataError, match="ema_params.fc.kernel(.|\n)*Choose a part with key"):
        checkpoints.restore(tree, Net)
    np.testing.assert_allclose(
        checkpoints.restore(tree, Net, key="ema_params").fc(X), EXPECTED, atol=1e-5
    )


def test_rules_rename_and_stack_a_flax_file_too(tmp_path):
    kernels = RNG.normal(size=(2, 4, 4)).astype("f4")
    np.savez(tmp_path / "a.npz", **{f"Encoder/block_{i}/kernel": kernels[i] for i in range(2)})
    like = nnx.eval_shape(
        lambda: nnx.vmap(lambda r: nnx.Linear(4, 4, use_bias=False, rngs=r))(nnx.Rngs(0).split(2))
    )
    model = checkpoints.restore(tmp_path / "a.npz", like, rules={"": "Encoder.block_{i}"})
    np.testing.assert_array_equal(model.kernel[...], kernels)


def test_any_tree_keeps_its_form():
    like = [{"w": np.zeros((4, 4), np.float16), "b": jnp.zeros(4), "name": "first"}, None]
    (layer, nothing) = checkpoints.restore(STATE, like, rules={"0": transpose("fc")})
    assert (layer["name"], layer["w"].dtype, nothing) == ("first", np.float16, None)
    state = checkpoints.restore(STATE, nnx.state(Net()), rules={"fc": transpose("fc")})
    np.testing.assert_array_equal(state["fc"]["kernel"][...], STATE["fc.weight"].T)
