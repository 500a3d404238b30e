"""Every rule, on square shapes, where only the outputs can tell right from wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxdata import DataError, checkpoints
from jaxdata.checkpoints import Layout
from tests.checkpoints.oracle import assert_bit_exact, randomized
from tests.helpers import make_mesh
from tests.optional import nn, torch
from tests.sizes import shrink

pytestmark = pytest.mark.filterwarnings("ignore:Following NumPy automatic rank promotion")
D = 4


def inputs(rank):
    return np.random.default_rng(0).normal(size=(D,) * rank).astype(np.float32)


def channels_first(layer, x):
    return layer(x.movedim(-1, 1)).movedim(1, -1)


def plainly(layer, x):
    return layer(x)


def conv_case(rank, groups):
    options = {"kernel_size": (D,) * rank, "padding": "VALID", "feature_group_count": groups}
    layer = getattr(nn, f"Conv{rank}d")(D, D, D, groups=groups)
    return layer, channels_first, rank + 2, ("Conv", (D, D), options), ("Conv", (D,), options)


def transposed_case(rank, transpose_kernel):
    options = {"kernel_size": (D,) * rank, "strides": (2,) * rank, "padding": "VALID"}
    options["transpose_kernel"] = transpose_kernel
    layer = getattr(nn, f"ConvTranspose{rank}d")(D, D, D, stride=2)
    flax = [("ConvTranspose", sizes, options) for sizes in ((D, D), (D,))]
    return layer, channels_first, rank + 2, *flax


def norm_case(layer, call, name, **options):
    options["epsilon"] = 1e-5
    return layer, call, 3, (name, (D,), options), (name, (), options)


# The torch layer, how to call it, the input's rank, and the NNX and the Linen layer.
CASES = {
    "linear": (nn.Linear(D, D), plainly, 2, ("Linear", (D, D), {}), ("Dense", (D,), {})),
    "general": (
        nn.Linear(D * D, D * D),
        lambda layer, x: layer(x.flatten(1)).reshape(x.shape),
        3,
        ("LinearGeneral", ((D, D), (D, D)), {"axis": (1, 2)}),
        ("DenseGeneral", ((D, D),), {"axis": (1, 2)}),
    ),
    **{f"conv{r}d groups={g}": conv_case(r, g) for r, g in ((1, 1), (2, 1), (2, 2), (3, 1))},
    **{f"transposed{r}d {t}": transposed_case(r, t) for r, t in ((1, 0), (2, 0), (2, 1), (3, 1))},
    "embedding": (nn.Embedding(D, D), plainly, 0, ("Embed", (D, D), {}), ("Embed", (D, D), {})),
    "prelu": (nn.PReLU(), plainly, 2, ("PReLU", (), {}), ("PReLU", (), {})),
    "layer norm": norm_case(nn.LayerNorm(D), plainly, "LayerNorm"),
    "rms norm": norm_case(nn.RMSNorm(D, 1e-5), plainly, "RMSNorm"),
    "batch norm": norm_case(
        nn.BatchNorm1d(D), channels_first, "BatchNorm", use_running_average=True
    ),
    "group norm": norm_case(nn.GroupNorm(2, D), channels_first, "GroupNorm", num_groups=2),
    "instance norm": norm_case(nn.InstanceNorm1d(D, affine=True), channels_first, "InstanceNorm"),
    "attention": (
        nn.MultiheadAttention(D, 2, batch_first=True),
        lambda layer, x: layer(x, x, x)[0],
        3,
        ("MultiHeadAttention", (2, D), {"decode": False}),
        ("MultiHeadAttention", (2,), {}),
    ),
}


@pytest.fixture
def round_trip(tmp_path, monkeypatch):
    """Restores directly and by way of Orbax. Returns the Flax output, and what export gives."""
    shrink(monkeypatch, box_bytes=24 * 4)

    def run(layer, flax_layer, *arguments, **options):
        torch.save(randomized(layer).state_dict(), original := tmp_path / "a.pt")
        is_nnx = isinstance(flax_layer, nnx.Module)
        like = flax_layer if is_nnx else (flax_layer, *arguments)
        checkpoints.convert(original, tmp_path / "orbax", like=like, **options)
        restored, again = (
            checkpoints.restore(original, like, **options),
            checkpoints.restore(tmp_path / "orbax", like),
        )
        jax.tree.map(np.testing.assert_array_equal, restored, again)
        model, variables = (restored, None) if is_nnx else (like, restored)
        checkpoints.export(model, tmp_path / "b.pt", like=original, variables=variables, **options)
        if not options and not isinstance(layer, nn.RNNBase):
            checkpoints.export(model, tmp_path / "c.pt", variables=variables)
            assert_bit_exact(torch.load(tmp_path / "c.pt"), torch.load(tmp_path / "b.pt"))
        output = restored(*arguments) if is_nnx else flax_layer.apply(restored, *arguments)
        return output, torch.load(tmp_path / "b.pt")

    return run


@pytest.mark.parametrize("api", [nnx, linen], ids=["nnx", "linen"])
@pytest.mark.parametrize("name", CASES)
def test_outputs_agree_and_export_is_bit_exact(round_trip, name, api):
    layer, call, rank, *flax_layers = CASES[name]
    kind, sizes, options = flax_layers[api is linen]
    rngs = {"rngs": nnx.Rngs(0)} if api is nnx and kind != "PReLU" else {}
    x = inputs(rank) if rank else np.array([3, 0, 1])
    output, exported = round_trip(layer, getattr(api, kind)(*sizes, **options, **rngs), x)
    np.testing.assert_allclose(output, call(layer, torch.tensor(x)).detach(), atol=2e-5)
    assert_bit_exact(exported, layer.state_dict())


def test_attention_over_keys_of_another_width(round_trip):
    layer = nn.MultiheadAttention(D, 2, kdim=3, vdim=3, batch_first=True)
    query, memory = inputs(3), inputs(3)[..., :3]
    output, exported = round_trip(layer, linen.MultiHeadAttention(2), query, memory)
    expected = layer(*map(torch.tensor, (query, memory, memory)))[0]
    np.testing.assert_allclose(output, expected.detach(), atol=1e-5)
    assert_bit_exact(exported, layer.state_dict())


@pytest.mark.parametrize(
    ("kind", "make"),
    [
        (nn.LSTM, lambda: Unrolled(nnx.LSTMCell)),
        (nn.LSTM, lambda: Unrolled(nnx.OptimizedLSTMCell)),
        (nn.LSTM, lambda: linen.RNN(linen.LSTMCell(D))),
        (nn.LSTM, lambda: linen.RNN(linen.OptimizedLSTMCell(D))),
        (nn.GRU, lambda: linen.RNN(linen.GRUCell(D))),
    ],
)
def test_recurrent_layers_and_their_merged_biases(round_trip, kind, make):
    layer, x, flax_layer = kind(D, D, batch_first=True), inputs(3), make()
    output, exported = round_trip(layer, flax_layer, x)
    expected = layer(torch.tensor(x))[0].detach()
    np.testing.assert_allclose(output, expected, atol=1e-5)
    weights = {name: value for name, value in layer.state_dict().items() if "weight" in name}
    assert_bit_exact({name: exported[name] for name in weights}, weights)
    layer.load_state_dict(exported, strict=True)
    np.testing.assert_allclose(layer(torch.tensor(x))[0].detach(), expected, atol=1e-6)


class Unrolled(nnx.Module):
    def __init__(self, kind):
        self.cell = kind(D, D, rngs=nnx.Rngs(0))

    def __call__(self, x):
        _, outputs = jax.lax.scan(self.cell, (jnp.zeros((D, D)),) * 2, x.swapaxes(0, 1))
        return outputs.swapaxes(0, 1)


def test_the_layers_of_a_deep_lstm_are_modules(round_trip):
    class Deep(nnx.Module):
        def __init__(self):
            self.stack = nnx.List([Unrolled(nnx.LSTMCell) for _ in range(2)])

        def __call__(self, x):
            return self.stack[1](self.stack[0](x))

    layer, x = nn.LSTM(D, D, 2, batch_first=True), inputs(3)
    output, _ = round_trip(layer, Deep(), x, rename=[(r"^l(\d)$", r"stack.\1.cell")])
    np.testing.assert_allclose(output, layer(torch.tensor(x))[0].detach(), atol=1e-5)


def test_the_stock_nnx_gru_is_refused(round_trip):
    with pytest.raises(DataError, match="no hidden bias for the n gate"):
        round_trip(nn.GRUCell(D, D), nnx.GRUCell(D, D, rngs=nnx.Rngs(0)))


def test_sequentials_and_layers_of_ones_own(round_trip):
    class Matmul(nnx.Module):
        def __init__(self):
            self.matrix = nnx.Param(jnp.zeros((D, D)))

        def __call__(self, x):
            return x @ self.matrix[...]

    checkpoints.register(Matmul, {"matrix": Layout("weight", axes=(1, 0))})
    layer = nn.Sequential(nn.Linear(D, D), nn.ReLU(), nn.Linear(D, D, bias=False))
    model = nnx.Sequential(nnx.Linear(D, D, rngs=nnx.Rngs(0)), nnx.relu, Matmul())
    output, _ = round_trip(layer, model, inputs(2))
    np.testing.assert_allclose(output, layer(torch.tensor(inputs(2))).detach(), atol=1e-5)


class Net(nnx.Module):
    def __init__(self, spec=None):
        rngs = nnx.Rngs(0)
        options = {"kernel_metadata": {"out_sharding": spec}} if spec else {}
        self.first = nnx.Linear(64, 2048, rngs=rngs, **options)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.token = nnx.Param(jnp.zeros(3))


@pytest.fixture
def net_file(tmp_path):
    state = {
        "first.weight": torch.randn(2048, 64),
        "first.bias": torch.randn(2048),
        "token": torch.ones(3),
    }
    torch.save(state, tmp_path / "net.pt")
    return tmp_path / "net.pt", state


def test_every_mismatch_is_listed_at_once(net_file):
    path, state = net_file
    torch.save(
        {"frist.weight": state["first.weight"], "first.bias": torch.ones(2), "tok": torch.ones(3)},
        path,
    )
    with pytest.raises(DataError) as error:
        checkpoints.restore(path, Net())
    for line in (
        "  first.weight (for first.kernel); nearest: frist.weight",
        "  tok; nearest: token",
        "  first.bias is (2,), and first.bias needs it to be (2048,)",
    ):
        assert line in str(error.value).splitlines()
    with pytest.raises(DataError, match="match no layer"):
        checkpoints.restore(path, Net(), layouts={"frist*x": "conv1d"})


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_an_abstract_model_gets_its_annotated_shardings(net_file, axis_type):
    path, state = net_file
    mesh = make_mesh((4, 2), axis_type)
    with jax.set_mesh(mesh):
        model = checkpoints.restore(path, nnx.eval_shape(lambda: Net(("model", "data"))))
        assert model.dropout(jnp.ones(3)).shape == (3,)
    assert model.first.kernel[...].sharding == NamedSharding(mesh, P("model", "data"))
    assert model.token[...].sharding.device_set == set(mesh.devices.flat)
    np.testing.assert_array_equal(model.first.kernel[...], state["first.weight"].T)


def test_linen_annotations_and_dtypes(tmp_path):
    torch.save(nn.Linear(8, 8).state_dict(), tmp_path / "a.pt")
    init = linen.with_partitioning(linen.initializers.zeros, ("data", None))
    like = linen.Dense(8, kernel_init=init, param_dtype=jnp.bfloat16), np.ones((1, 8))
    kernel = checkpoints.restore(tmp_path / "a.pt", like, mesh=make_mesh((4, 2)))["params"][
        "kernel"
    ]
    assert (kernel.sharding.spec, kernel.dtype) == (P("data", None), jnp.bfloat16)


def test_restore_checks_crcs_and_read_does_not(net_file):
    path, state = net_file
    data = bytearray(path.read_bytes())
    data[data.index(state["first.bias"].numpy().tobytes())] ^= 1
    path.write_bytes(data)
    assert checkpoints.read(path)["first.bias"][0] != state["first.bias"][0]
    with pytest.raises(DataError, match="checksum"):
        checkpoints.restore(path, Net())


def test_export_needs_names_and_values(tmp_path):
    with pytest.raises(DataError, match="as like"):
        checkpoints.export(Net(), tmp_path / "a.pt", rename=[("a", "b")])
    with pytest.raises(DataError, match="has no values"):
        checkpoints.export(nnx.eval_shape(Net), tmp_path / "a.pt")


class Pair(nnx.Module):
    def __init__(self, shared=False):
        self.a = nnx.Linear(D, D, use_bias=False, rngs=nnx.Rngs(0))
        if shared:
            self.b = self.a


def test_a_tie_is_shared_memory_even_if_ignored_and_a_copy_is_none(tmp_path):
    weight, path = torch.randn(D, D), tmp_path / "a.pt"
    torch.save({"a.weight": weight, "tied.weight": weight, "teacher.weight": weight.clone()}, path)
    with pytest.raises(DataError, match="Unused by the model:\n  teacher.weight\n"):
        checkpoints.restore(path, Pair())
    checkpoints.export(model := Pair(), tmp_path / "b.pt", like=path, ignore=["t*"])
    new = model.a.kernel[...].T
    expected = {"a.weight": new, "tied.weight": new, "teacher.weight": weight}
    assert_bit_exact(torch.load(tmp_path / "b.pt"), expected)
    with pytest.raises(DataError, match="shares weights"):
        checkpoints.export(Pair(shared=True), tmp_path / "c.pt")


def test_a_rule_that_would_do_nothing_is_an_error(tmp_path):
    class Own(nnx.Module):
        def __init__(self):
            self.weight = nnx.Param(jnp.zeros((D, D)))

    weight = inputs(2)
    checkpoints.write({"a.weight": weight}, tmp_path / "a")
    with pytest.raises(DataError, match="match no layer"):
        checkpoints.restore(tmp_path / "a", Pair(), layouts={"": "conv1d"})
    checkpoints.register(Own, {"kernel": Layout("weight", axes=(1, 0))})
    with pytest.raises(DataError, match=r"names \['kernel'\], but that layer has \['weight'\]"):
        checkpoints.restore(tmp_path / "a", Own(), key="a")
    checkpoints.register(Own, {"weight": Layout("weight", axes=(1, 0))})
    np.testing.assert_array_equal(
        checkpoints.restore(tmp_path / "a", Own(), key="a").weight[...], weight.T
    )


def test_export_replaces_only_what_it_writes_again(tmp_path):
    checkpoints.export(Pair(), tmp_path / "run")
    checkpoints.export(Pair(), tmp_path / "run", overwrite=True)
    (tmp_path / "run/train.py").touch()
    with pytest.raises(DataError, match="holds other files"):
        checkpoints.export(Pair(), tmp_path / "run", overwrite=True)
