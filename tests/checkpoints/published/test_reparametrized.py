import jax
import ml_dtypes
import numpy as np
import pytest

from jaxdata import DataError
from jaxdata._tensors.lazy import InMemory
from jaxdata.checkpoints._published.derived import derived_weights
from tests.checkpoints.published.lazies import Traced, assert_gives, lazy, under_jit
from tests.optional import nn, torch
from tests.sizes import shrink

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*:FutureWarning")

LAYERS = {
    "linear": (lambda: nn.Linear(6, 4), (2, 6)),
    "square": (lambda: nn.Linear(6, 6), (2, 6)),
    "conv": (lambda: nn.Conv1d(6, 6, 3), (2, 6, 5)),
    "one": (lambda: nn.Conv1d(1, 1, 3), (2, 1, 5)),
    "up": (lambda: nn.ConvTranspose1d(6, 4, 3), (2, 6, 5)),
    "square up": (lambda: nn.ConvTranspose1d(6, 6, 3), (2, 6, 5)),
}
CASES = [
    *(("weight_norm", "conv", {"dim": dim}) for dim in (0, 1, 2, -2, None)),
    ("weight_norm", "linear", {"name": "bias"}),
    *(("spectral_norm", layer, {}) for layer in LAYERS),
    ("spectral_norm", "square", {"dim": 1}),
]


def trained(function, kind, options, spelling):
    """As a checkpoint has it: one update after the last forward pass."""
    torch.manual_seed(0)
    build, shape = LAYERS[kind]
    layer, x = build(), torch.randn(shape)
    if function == "pruning":
        from torch.nn.utils import prune

        prune.l1_unstructured(layer, "weight", 0.5)
    else:
        getattr(nn.utils.parametrizations if spelling == "new" else nn.utils, function)(
            layer, **options
        )
    layer(x)
    for parameter in layer.parameters():
        parameter.data *= 1.5 + torch.randn_like(parameter) / 20
    layer.eval()(x)
    return layer, x


@pytest.mark.parametrize(
    ("function", "kind", "options", "spelling"),
    [(*case, each) for case in CASES for each in ("old", "new")] + [("pruning", "conv", {}, "")],
    ids=str,
)
def test_folds_and_the_way_back(monkeypatch, function, kind, options, spelling):
    shrink(monkeypatch, box_bytes=40)
    (layer, x), name = trained(function, kind, options, spelling), options.get("name", "weight")
    tensors = lazy(layer.state_dict(prefix="a."))
    (found,) = derived_weights(tensors, None, "m.pt").values()
    assert found.how == f"{function} folded"
    assert not any(each.reads for each in tensors.values())
    assert set(found.tensor.checks()) == {tensors[each].check for each in found.stored}
    assert_gives(found.tensor, getattr(layer, name), 1e-6)
    for dtype in np.float32, ml_dtypes.bfloat16:
        same = found.store(InMemory(found.tensor.read().astype(dtype)))
        assert same == {each: tensors[each] for each in found.stored}

    new = np.random.default_rng(0).normal(size=found.tensor.shape).astype(np.float32)
    new[1:2] = 0
    changed = tensors | found.store(InMemory(new))
    layer.load_state_dict({n[2:]: torch.tensor(each.read()) for n, each in changed.items()})
    layer(x)
    np.testing.assert_allclose(getattr(layer, name).detach(), new, atol=1e-5)
    assert_gives(derived_weights(changed, None, "m.pt")[f"a.{name}"].tensor, new, 1e-5)


@pytest.mark.parametrize(
    ("function", "kind"),
    [("weight_norm", "conv"), ("spectral_norm", "square up"), ("pruning", "conv")],
)
def test_gradients_under_jit_equal_torchs(function, kind):
    layer, _ = trained(function, kind, {}, "new")
    layer.weight.sin().sum().backward()

    def loss(arrays):
        tensors = {name: Traced(each) for name, each in arrays.items()}
        return jax.numpy.sin(derived_weights(tensors, None, "")["weight"].tensor.read()).sum()

    gradients = jax.jit(jax.grad(loss))({n: x.numpy() for n, x in layer.state_dict().items()})
    for name, parameter in layer.named_parameters():
        if name != "bias":
            np.testing.assert_allclose(gradients[name], parameter.grad, atol=1e-5)


def test_norms_take_one_pass_in_small_boxes(monkeypatch):
    shrink(monkeypatch, box_bytes=64)
    tensors = lazy({"w_g": np.ones((1, 8), np.float32), "w_v": np.ones((16, 8), np.float32)})
    tensor = derived_weights(tensors, None, "m.pt")["w"].tensor
    for row in range(16):
        np.testing.assert_array_equal(tensor.read_box((slice(row, row + 1), slice(0, 8))), 0.25)
    assert (sum(tensors["w_v"].reads), max(tensors["w_v"].reads)) == (2 * 128, 16)


def test_a_spectral_norm_whose_axis_does_not_show_is_refused():
    torch.manual_seed(0)
    tensors = lazy(nn.utils.spectral_norm(nn.ConvTranspose1d(16, 16, 3)).state_dict())
    with pytest.raises(DataError, match="'weight' in m.pt .*which axis"):
        derived_weights(tensors, None, "m.pt")["weight"].tensor.read()
    assert np.isnan(
        under_jit(lambda x: derived_weights(x, None, "")["weight"].tensor, tensors)
    ).all()


def test_what_cannot_be_stored_is_refused():
    layer, _ = trained("spectral_norm", "linear", {}, "new")
    store = derived_weights(lazy(layer.state_dict()), None, "m.pt")["weight"].store
    for shape, words in ((4, 6), "zero"), ((5, 6), "cannot become"):
        with pytest.raises(DataError, match=words):
            store(InMemory(np.zeros(shape, np.float32)))


def test_other_parametrizations_and_similar_names_are_left_alone():
    known = nn.utils.parametrizations
    states = [
        known.orthogonal(nn.Linear(3, 3)).state_dict(),
        known.spectral_norm(known.weight_norm(nn.Linear(3, 3))).state_dict(),
        {"weight_g": torch.ones(3, 3), "weight_v": torch.ones(3, 3)},
        {"time_mix_g": torch.ones(1, 1, 3), "time_mix_v": torch.ones(1, 1, 3)},
        {"w": torch.ones(3, 3), "w_orig": torch.ones(3, 3), "w_mask": torch.ones(3, 3)},
    ]
    assert [derived_weights(lazy(each), None, "m.pt") for each in states] == [{}] * 5
