"""What `export` takes from a model: its checkpoint, its kept parameters and its state."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import linen, nnx, serialization

from jaxdata import DataError, DataWarning, checkpoints
from jaxdata.checkpoints import resized
from tests.checkpoints.oracle import assert_bit_exact, randomized
from tests.optional import nn, torch

pytestmark = pytest.mark.filterwarnings("ignore:Following NumPy automatic rank promotion")
X = np.random.default_rng(0).normal(size=(5, 4)).astype("f4")
SWAP = {"a": "b", "b": "a"}


def linear(outputs=4, **options):
    return nnx.Linear(4, outputs, rngs=nnx.Rngs(0), **options)


def state_of(**modules):
    return randomized(nn.ModuleDict(modules)).state_dict()


@pytest.mark.parametrize("name", ["orbax", "a.msgpack", "a.npz", "torch.pt"])
@pytest.mark.parametrize("kind", ["nnx", "tree"])
def test_a_checkpoint_is_read_by_the_models_own_names(tmp_path, name, kind):
    state, path = state_of(a=nn.Linear(4, 4), b=nn.Linear(4, 4)), tmp_path / name
    like = {key: linear() if kind == "nnx" else {"weight": X[:4], "bias": X[0]} for key in "ab"}
    model = checkpoints.restore(state, nnx.Dict(like) if kind == "nnx" else like, rules=SWAP)
    tree = nnx.to_pure_dict(nnx.state(model)) if kind == "nnx" else model
    if name == "orbax":
        with ocp.StandardCheckpointer() as saver:
            saver.save(path, {"model": tree, "step": 3})
    elif name == "a.msgpack":
        path.write_bytes(serialization.to_bytes(tree))
    elif name == "a.npz":
        np.savez(path, **{f"{key}.{leaf}": x for key in tree for leaf, x in tree[key].items()})
    else:  # This one does need the rules.
        torch.save(state, path)
    checkpoints.export(model, tmp_path / "back.pt", like=state, rules=SWAP, variables=path)
    assert_bit_exact(torch.load(tmp_path / "back.pt"), state)


def test_ignore_does_not_hide_the_new_head_in_a_checkpoint(tmp_path):
    state = state_of(fc=nn.Linear(4, 4), head=nn.Linear(4, 9))
    like, options = nnx.Dict(fc=linear(), head=linear(2)), {"ignore": "head*", "keep": "head"}
    checkpoints.convert(state, tmp_path / "run", like=like, **options)
    checkpoints.export(like, tmp_path / "a.pt", like=state, variables=tmp_path / "run", **options)
    assert_bit_exact(
        torch.load(tmp_path / "a.pt"),
        state | {"head.weight": like.head.kernel[...].T, "head.bias": like.head.bias[...]},
    )


class Probe(nnx.Module):
    def __init__(self):
        self.fc, self.probe = linear(), nnx.Param(jnp.ones(4))
        self.table, self.loose = nnx.Variable(jnp.ones(3)), jnp.ones(3)


class LinenProbe(linen.Module):
    @linen.compact
    def __call__(self, x):
        self.variable("constants", "table", jnp.ones, 3)
        return linen.Dense(4, name="fc")(x) @ self.param("probe", linen.initializers.ones, 4)


@pytest.mark.parametrize("has_original", [True, False])
@pytest.mark.parametrize("kind", ["nnx", "linen", "tree"])
def test_kept_parameters_are_exported_and_kept_constants_are_not(tmp_path, kind, has_original):
    state, keep = state_of(fc=nn.Linear(4, 4)), ["probe", "table", *["loose"] * (kind == "nnx")]
    tree = {"fc": {"weight": X[:4], "bias": X[0]}, "probe": np.ones(4, "f4"), "table": np.arange(3)}
    like = {"nnx": Probe(), "linen": (LinenProbe(), X), "tree": tree}[kind]
    restored = checkpoints.restore(state, like, keep=keep)
    model, variables = (like, restored) if kind == "linen" else (restored, None)
    original = state if has_original else None
    checkpoints.export(model, tmp_path / "a.pt", like=original, keep=keep, variables=variables)
    assert_bit_exact(torch.load(tmp_path / "a.pt"), state | {"probe": torch.ones(4)})


def tied_state():
    state = state_of(embed=nn.Embedding(6, 4))
    return state | {"head.weight": state["embed.weight"]}


def embedding(rows=6):
    return nnx.Embed(rows, 4, rngs=nnx.Rngs(0))


@pytest.mark.parametrize("keep", ["head", "embed", "*"])
def test_kept_tensors_that_torch_ties_must_be_equal(tmp_path, keep):
    model = nnx.Dict(embed=embedding(), head=linear(6, use_bias=False))
    with pytest.raises(DataError, match="tied to"):
        checkpoints.export(model, tmp_path / "a.pt", like=tied_state(), keep=keep)
    model.head.kernel[...] = model.embed.embedding[...].T
    checkpoints.export(model, tmp_path / "a.pt", like=tied_state(), keep=keep)


@pytest.mark.parametrize("rows", [6, 8])
def test_an_ignored_tensor_follows_the_kept_one_that_it_is_tied_to(tmp_path, rows):
    model = nnx.Dict(embed=embedding(rows))
    checkpoints.export(model, tmp_path / "a.pt", like=tied_state(), keep="embed", ignore="head*")
    expected = dict.fromkeys(tied_state(), model.embed.embedding[...])
    assert_bit_exact(torch.load(tmp_path / "a.pt"), expected)


def test_a_smaller_head_is_no_longer_tied_to_a_growing_embedding(tmp_path):
    model = nnx.Dict(embed=embedding(8), head=linear(2, use_bias=False))
    rules = {"embed": resized("embed")}
    checkpoints.export(model, tmp_path / "a.pt", like=tied_state(), keep="head", rules=rules)
    assert_bit_exact(
        torch.load(tmp_path / "a.pt"),
        {"embed.weight": model.embed.embedding[...], "head.weight": model.head.kernel[...].T},
    )


def test_with_no_config_only_resized_lets_a_tensor_grow(tmp_path):
    state = state_of(embed=nn.Embedding(6, 4), pos=nn.Embedding(3, 4))
    model = nnx.Dict(embed=embedding(8), pos=embedding(3))
    with pytest.raises(DataError, match="use resized"):
        checkpoints.export(model, tmp_path / "a.pt", like=state)
    model.pos, rules = embedding(5), {name: resized(name) for name in ("embed", "pos")}
    checkpoints.export(model, tmp_path / "a.pt", like=state, rules=rules, vocab_size=7)
    assert_bit_exact(
        torch.load(tmp_path / "a.pt"),
        {"embed.weight": model.embed.embedding[:7], "pos.weight": model.pos.embedding[...]},
    )


@pytest.mark.parametrize("mode", ["ema", "batch"])
@pytest.mark.parametrize("is_restored", [True, False])
def test_equinox_statistics_come_from_the_state(tmp_path, mode, is_restored):
    twin, options = randomized(nn.BatchNorm1d(4)), {"axis_name": "b", "mode": mode}
    if is_restored:
        model = checkpoints.restore(twin.state_dict(), eqx.nn.BatchNorm(4, **options))
        state = eqx.nn.State(model)
    else:
        model, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(4, **options)

    def run(model, state):
        return jax.vmap(model, (0, None), (0, None), axis_name="b")(X + 3, state)

    _, state = run(model, state)
    for like in twin.state_dict(), None:
        checkpoints.export(model, tmp_path / "a.pt", like=like, variables=state, overwrite=True)
        twin.load_state_dict(torch.load(tmp_path / "a.pt"))
        expected, _ = run(eqx.nn.inference_mode(model), state)
        np.testing.assert_allclose(twin(torch.tensor(X + 3)).detach(), expected, atol=1e-4)
    expectation = pytest.warns if is_restored else pytest.raises
    with expectation(DataWarning if is_restored else DataError, match="State as variables"):
        checkpoints.export(model, tmp_path / "b.pt")
    with pytest.raises(DataError, match="another model"):
        checkpoints.export(eqx.nn.BatchNorm(4, **options), tmp_path / "c.pt", variables=state)


@pytest.mark.parametrize("kind", ["tree", "conv1d"])
def test_a_square_lora_layer_is_merged_the_right_way_round(tmp_path, kind):
    a, b, weight = X[:2], X[2:4].T, X[1:]
    if kind == "tree":
        model, options = {"fc": {"weight": weight, "lora_A.weight": a, "lora_B.weight": b}}, {}
    else:
        model = nnx.Dict(fc=nnx.LoRALinear(4, 4, lora_rank=2, use_bias=False, rngs=nnx.Rngs(0)))
        model.fc.kernel[...], options = weight, {"layouts": {"fc": "conv1d"}, "keep": "fc"}
        model.fc.lora.lora_a[...], model.fc.lora.lora_b[...] = a.T, b.T
    checkpoints.export(model, tmp_path / "a.pt", like={"fc.weight": weight}, **options)
    expected = weight + (b @ a if kind == "tree" else a.T @ b.T)
    np.testing.assert_allclose(torch.load(tmp_path / "a.pt")["fc.weight"], expected, atol=1e-5)


def test_vocab_size_does_not_cut_a_new_classifier(tmp_path):
    state = state_of(embed=nn.Embedding(6, 4), head=nn.Linear(4, 2))
    model, rules = nnx.Dict(embed=embedding(8), head=linear(9)), {"embed": resized("embed")}
    checkpoints.export(model, tmp_path / "a.pt", like=state, rules=rules, keep="head", vocab_size=7)
    rows = {name: len(x) for name, x in torch.load(tmp_path / "a.pt").items()}
    assert rows == {"embed.weight": 7, "head.weight": 9, "head.bias": 9}
