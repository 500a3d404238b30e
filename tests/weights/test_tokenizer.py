import json
import os
import pickle

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from flax import linen, nnx
from huggingface_hub import hf_hub_download
from hypothesis import given
from hypothesis import strategies as st

from jaxdata import DataError, DataWarning, checkpoints, weights
from tests.helpers import DATA, from_hub
from tests.optional import torch

pytestmark = pytest.mark.filterwarnings("ignore:Following NumPy automatic rank promotion")
ZOO = DATA / "rpg/zoo"
FILES = sorted(ZOO.iterdir())
with np.load(DATA / "rpg/expected.npz") as archive:
    EXPECTED = dict(archive)
AS_RPG = {"token_size": 16, "fill_value": np.nan, "variance_floor": 1e-3}


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("granularity", ["flat", "layer", 2])
def test_rpgs_own_tokens_on_both_paths(granularity, cached):
    make, origin = (
        (weights.load_tokenizer, DATA / "rpg/structure.cache") if cached else (weights.fit, ZOO)
    )
    tokenizer = make(origin, granularity=granularity, **AS_RPG)
    expected = EXPECTED[f"{tokenizer.granularity}_tokens"]
    models = [dict(checkpoints.read(path)) for path in FILES]
    batch = {name: np.stack([model[name] for model in models]) for name in reversed(models[0])}
    close(tokenizer.encode(batch), expected)
    close(tokenizer.encode(FILES[1]), expected[1])
    close(weights.zoo(ZOO, tokenizer).read([0, 1, 2])["tokens"], expected)
    on_device = tokenizer.encode(jax.tree.map(jnp.asarray, batch))
    assert isinstance(on_device, jax.Array)
    close(on_device, expected)
    close(jax.jit(jax.vmap(tokenizer.encode))(batch), expected)
    np.testing.assert_array_equal(tokenizer.mask, ~np.isnan(expected[0]))
    for decoded in (tokenizer.decode(expected), jax.jit(tokenizer.decode)(expected)):
        for entry in tokenizer.entries:
            close(decoded[entry.name], batch[entry.name])


@pytest.mark.parametrize("xp", [np, jnp])
def test_rpgs_decoding_of_noise(xp):
    decoded = weights.fit(ZOO, **AS_RPG).decode(xp.asarray(EXPECTED["noise"]))
    assert list(decoded) == list(torch.load(FILES[0]))
    for name, value in decoded.items():
        assert isinstance(value, xp.ndarray)
        close(value, EXPECTED[f"noise_decoded/{name}"])


def test_rpgs_embeddings():
    flat, layer, row = (weights.fit(ZOO, granularity=each, **AS_RPG) for each in range(3))
    for tokenizer in (layer, row):
        close(tokenizer.position_embedding(), EXPECTED[f"{tokenizer.granularity}_2d"])
        close(
            weights.sincos_2d(tokenizer.coordinates[None], 8)[0],
            EXPECTED[f"{tokenizer.granularity}_2d"],
        )
    close(layer.position_embedding(kind="1d"), EXPECTED["layer_1d"])
    close(weights.sincos_1d(np.arange(17), 8), EXPECTED["layer_1d"])
    assert flat.coordinates[5:].tolist() == [[0, 5], [0, 6], [2, 0], [6, 0], [6, 1], [7, 0], [9, 0]]
    assert flat.position_embedding(6).shape == (12, 6)
    np.testing.assert_array_equal(flat.position_embedding(kind="none"), np.zeros((12, 8)))


@pytest.mark.filterwarnings("ignore:.*wastes less")
@given(
    shapes=st.lists(st.lists(st.integers(0, 7), max_size=3), max_size=5),
    dtypes=st.lists(
        st.sampled_from(["f4", "f2", "f8", ml_dtypes.bfloat16, "i8", "?"]), min_size=5, max_size=5
    ),
    token_size=st.integers(1, 40),
    granularity=st.integers(0, 2),
)
def test_anything_round_trips(tmp_path_factory, shapes, dtypes, token_size, granularity):
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("tokenizer") / "a.json"
    zoo = [{"first": rng.normal(size=3).astype("f4"), "rest": []} for _ in range(2)]
    for shape, dtype in zip(shapes, dtypes, strict=False):
        for model in zoo:
            model["rest"].append(
                np.asarray(
                    rng.normal(size=shape) + 3 if np.dtype(dtype).kind in "fV" else np.ones(shape),
                    dtype,
                )
            )
    weights.fit(zoo, token_size=token_size, granularity=granularity).save(path)
    tokenizer = weights.load_tokenizer(path)
    tokens = tokenizer.encode(zoo[1])
    assert not tokens[~tokenizer.mask].any()
    decoded = tokenizer.decode(tokens, restore_dtypes=True)
    assert jax.tree.structure(decoded) == jax.tree.structure(zoo[1])
    for actual, expected in zip(*map(jax.tree.leaves, (decoded, zoo[1])), strict=True):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        close(actual.astype("f8"), expected.astype("f8"))


def test_constant_tensors_and_variances_make_no_noise():
    model = {"ones": np.ones(3, "f4"), "tenths": np.full(99, 0.1, "f4"), "zeros": np.zeros(3, "f4")}
    tokenizer = weights.fit([model | {"running_var": np.ones(5, "f4")}] * 2, token_size=4)
    tokens = tokenizer.encode(model | {"running_var": np.ones(5, "f4")})
    assert np.abs(tokens).max() < 0.05
    for name, value in model.items():
        np.testing.assert_array_equal(tokenizer.decode(tokens)[name], value)


def test_statistics_are_accurate_in_bf16_and_far_from_zero():
    rng = np.random.default_rng(0)
    zoo = [{"w": (rng.normal(size=50) / 50 + 0.997).astype(ml_dtypes.bfloat16)} for _ in range(500)]
    assert weights.fit(zoo).entries[0].mean == pytest.approx(0.997, abs=1e-3)
    for offset in (0, 1000):
        values = (rng.normal(size=200_000) + np.linspace(0, 1, 200_000) + offset).astype("f4")
        (entry,) = weights.fit([{"w": values}]).entries
        close([entry.mean, entry.std], [values.mean(dtype="f8"), values.std(dtype="f8", ddof=1)])


def test_transposed_and_channels_last_tensors_go_in_logical_order(tmp_path):
    state = {
        "a": torch.randn(6, 5).T,
        "b": torch.randn(2, 3, 2, 2).to(memory_format=torch.channels_last),
    }
    torch.save(state, tmp_path / "a.pt")
    tokenizer = weights.fit(tmp_path, token_size=13, granularity="row")
    plain = {name: value.contiguous().numpy() for name, value in state.items()}
    np.testing.assert_array_equal(tokenizer.encode(tmp_path / "a.pt"), tokenizer.encode(plain))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"w": np.ones(4)}, r"'w' has the shape \(4,\)"),
        ({"w": None}, "'w' is missing"),
        ({"more": np.ones(1)}, "'more' is not in the tokenizer"),
        ({"w": np.array([1, np.nan, 2])}, "'w' holds NaN"),
        ({"w": np.array([1, np.inf, 2])}, "'w' holds NaN, infinity"),
    ],
)
def test_a_bad_model_is_named(tmp_path, change, message):
    good = {"w": np.arange(3.0), "b": np.arange(2.0)}
    checkpoints.write(good, tmp_path / "0.pt")
    checkpoints.write(
        {k: v for k, v in (good | change).items() if v is not None}, tmp_path / "1.pt"
    )
    with pytest.raises(DataError, match=f"1.pt: {message}"):
        weights.fit(tmp_path)
    with pytest.raises(DataError, match=f"1.pt: {message}"):
        weights.zoo(tmp_path, weights.fit([good]))[1]


def test_limits_are_errors_and_waste_a_warning():
    tokenizer = weights.fit([{"w": np.arange(3.0), "steps": np.array(2**40)}], token_size=4)
    assert tokenizer.decode(np.zeros((1, 4)))["steps"] == 2**40
    with pytest.raises(DataError, match="'steps' does not fit"):
        jax.jit(tokenizer.decode)(np.zeros((1, 4)))
    with pytest.raises(DataError, match=r"end in \(1, 4\)"):
        tokenizer.decode(np.zeros((2, 4)))
    with pytest.warns(DataWarning, match="16,418 tokens"):
        weights.fit([{"w": np.ones((2, 8209))}], granularity="row")


def test_include_and_exclude():
    tokenizer = weights.fit(ZOO, include=["bn.*", "fc.bias"], exclude="*running*", token_size=4)
    decoded = tokenizer.decode(tokenizer.encode(FILES[0]))
    assert list(decoded) == ["bn.weight", "bn.bias", "bn.num_batches_tracked", "fc.bias"]
    with pytest.raises(DataError, match="no floats to tokenize"):
        weights.fit(ZOO, include="lora*")


def test_a_loss_flows_through_decoded_weights_into_flax():
    def make(seed):
        rngs = nnx.Rngs(seed)
        return nnx.Sequential(
            nnx.Linear(3, 4, rngs=rngs), nnx.BatchNorm(4, use_running_average=True, rngs=rngs)
        )

    model, x = make(0), jnp.ones((2, 3))
    tokenizer = weights.fit([model, make(1)], token_size=8, fill_value=np.nan)
    assert [entry.name for entry in tokenizer.entries if entry.variance_scale] == ["layers.1.var"]

    def loss(tokens):
        return nnx.merge(nnx.graphdef(model), tokenizer.decode(tokens))(x).sum()

    value, gradient = jax.jit(jax.value_and_grad(loss))(tokenizer.encode(model))
    close(value, model(x).sum())
    assert np.isfinite(gradient).all()
    assert gradient[tokenizer.mask].any()
    assert not gradient[~tokenizer.mask].any()

    variables = linen.Dense(4).init(jax.random.key(0), x)
    tokenizer = weights.fit([variables], token_size=8)
    jax.tree.map(close, tokenizer.decode(tokenizer.encode(variables)), variables)


def test_a_version_1_tokenizer_opens():
    tokenizer = weights.load_tokenizer(DATA / "weight_tokenizer_v1.json")
    close(tokenizer.encode(FILES[2]), EXPECTED["layer_tokens"][2])
    assert (
        tokenizer.fingerprint
        == json.loads((DATA / "weight_tokenizer_v1.json").read_text())["fingerprint"]
    )


def test_nothing_in_a_cache_runs_not_even_in_its_storages(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    class Nested:
        def __reduce__(self):
            return torch.storage._load_from_bytes, (pickle.dumps(MakesFolder()),)

    for payload in (MakesFolder(), Nested()):
        (tmp_path / "a.cache").write_bytes(pickle.dumps({"structure": payload}))
        with pytest.raises(DataError, match="mkdir"):
            weights.load_tokenizer(tmp_path / "a.cache", token_size=4, granularity=1)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(DataError, match="Give token_size and granularity"):
        weights.load_tokenizer(DATA / "rpg/structure.cache")


def test_the_commands_give_a_file_that_torch_loads_strictly(command, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(5, 3), torch.nn.BatchNorm1d(3)).half()
    torch.save(model.state_dict(), tmp_path / "a.pth")
    saved, tokens, back = (tmp_path / name for name in ("t.json", "t.npy", "back.pth"))
    assert command("weights", "fit", tmp_path, saved, "--token-size", 4)[0] == 0
    assert "9 tokens of 4, by layer; 16.7% padding" in command("inspect", saved)[1]
    assert command("weights", "encode", saved, tmp_path / "a.pth", tokens)[0] == 0
    assert command("weights", "decode", saved, tokens, back)[0] == 0
    torch.testing.assert_close(torch.load(back), dict(model.state_dict()), rtol=0, atol=0)
    model.load_state_dict(torch.load(back), strict=True)
    assert command("weights", "decode", saved, saved, tmp_path / "other.pth")[0] == 1


@pytest.mark.hub
def test_resnet_18():
    path = from_hub(hf_hub_download, "timm/resnet18.a1_in1k", filename="model.safetensors")
    tokenizer = weights.fit([path])
    assert tokenizer.num_tokens == 1510
    decoded = tokenizer.decode(tokenizer.encode(path))
    for name, value in checkpoints.read(path).items():
        np.testing.assert_allclose(
            decoded[name], value, atol=2e-6 * np.abs(value).max(), err_msg=name
        )
