import csv
import json
import pickle

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxdata import DataError, DataWarning, pythia
from tests.helpers import from_hub
from tests.pythia.runs import DENSE, gradient_steps, tensors, write_run

QKV = DENSE.replace("dense", "query_key_value")
STEPS = [0, 10, 200]


def cka(x, y):
    x, y = (np.float64(m) - np.float64(m).mean(0) for m in (x, y))
    return np.linalg.norm(y.T @ x) ** 2 / np.linalg.norm(x.T @ x) / np.linalg.norm(y.T @ y)


def rank(m):
    values = np.linalg.svd(np.float64(m), compute_uv=False)
    shares = values[values > 0] / values.sum()
    return np.exp(-shares @ np.log(shares))


def similarity(g):
    flat = np.float64(g).reshape(len(g), -1)
    flat /= np.linalg.norm(flat, axis=1, keepdims=True)
    return (flat[1:] * flat[:-1]).sum(1).mean()


def circuits(qkv, dense, heads):
    size = len(dense) // heads
    values = [np.float64(qkv)[(3 * h + 2) * size :][:size] for h in range(heads)]
    return np.array([dense[:, h * size :][:, :size] @ values[h] for h in range(heads)])


@settings(max_examples=15)
@given(
    shape=st.sampled_from([(3, 2), (128, 300), (60, 12)]),
    inner=st.sampled_from([1, 2, 400]),
    scale=st.sampled_from([1e-25, 1.0, 1e25]),
    seed=st.integers(0, 99),
)
def test_measures_match_float64_at_any_scale_and_rank(shape, inner, scale, seed):
    rng = np.random.default_rng(seed)
    x, y = np.float32(
        scale * (rng.normal(size=(2, shape[0], inner)) @ rng.normal(size=(inner, shape[1])) + 3)
    )
    assert pythia.cka(x, y[:, 1:]) == pytest.approx(cka(x, y[:, 1:]), abs=1e-5)
    assert pythia.effective_rank(x) == pytest.approx(rank(x), rel=2e-4)
    assert pythia.effective_rank(x, proportional=True) == pytest.approx(
        rank(x) / min(shape), rel=2e-4
    )
    assert pythia.gradient_similarity(x) == pytest.approx(similarity(x), abs=1e-5)


def test_zero_and_constant_input_give_zero_and_finite_gradients():
    zeros, x = (
        np.zeros((5, 3), np.float32),
        np.float32(np.random.default_rng(0).normal(size=(5, 3))),
    )
    assert pythia.cka(zeros, x) == pythia.cka(zeros + 0.1, x) == pythia.cka(zeros, zeros) == 0
    assert pythia.effective_rank(zeros) == pythia.gradient_similarity(zeros) == 0
    assert pythia.gradient_similarity(np.stack([x, x, zeros])) == pytest.approx(0.5)
    for function in lambda m: pythia.cka(m, x), pythia.effective_rank, pythia.gradient_similarity:
        assert np.isfinite(jax.grad(function)(zeros)).all()
        assert np.isnan(function(np.where(x > 0, np.nan, x)))


def test_the_largest_floats():
    x = np.eye(3, dtype=np.float32) * 3e38
    assert pythia.effective_rank(x) == pytest.approx(3)
    assert pythia.cka(x, np.eye(3)) == pytest.approx(1)
    assert pythia.gradient_similarity(np.stack([x, x])) == pytest.approx(1)


def test_shapes_that_do_not_go_together():
    qkv, dense = np.ones((2, 12, 4)), np.ones((3, 4, 4))
    with pytest.raises(DataError, match="batch axes"):
        pythia.cka(qkv.mT, dense)
    with pytest.raises(DataError, match="batch axes"):
        pythia.ov_circuit(qkv, dense, 2)
    with pytest.raises(DataError, match="shape of its weights"):
        pythia.ov_gradient(qkv[0], dense[0], qkv[0, :, :1], dense[0], 2)


def test_batches_and_narrow_dtypes():
    x = jax.random.normal(jax.random.key(0), (3, 6, 4), "bfloat16")
    np.testing.assert_allclose(pythia.effective_rank(x), [rank(m) for m in x], rtol=1e-5)
    np.testing.assert_allclose(pythia.cka(x, x[-1:]), [cka(m, x[-1]) for m in x], rtol=1e-5)


def test_ov_circuits_and_their_gradient():
    w, g = tensors("weights", 0, width=12), tensors("gradients", 0, width=12)
    expected = circuits(w[QKV], w[DENSE], 3)
    np.testing.assert_allclose(
        pythia.ov_circuit(w[QKV], w[DENSE], 3, by_head=True), expected, atol=1e-5
    )
    np.testing.assert_allclose(pythia.ov_circuit(w[QKV], w[DENSE], 3), expected.sum(0), atol=1e-5)
    _, change = jax.jvp(lambda *m: pythia.ov_circuit(*m, 3), (w[QKV], w[DENSE]), (g[QKV], g[DENSE]))
    np.testing.assert_allclose(
        pythia.ov_gradient(w[QKV], w[DENSE], g[QKV], g[DENSE], 3), change, atol=1e-5
    )
    with pytest.raises(DataError, match="for 5 heads"):
        pythia.ov_circuit(w[QKV], w[DENSE], 5)


@pytest.mark.hub
def test_the_v_slice_gives_the_values_that_transformers_computes(tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = from_hub(load, "EleutherAI/pythia-14m", dtype=torch.float32)
    (folder := tmp_path / "models/14m/checkpoint_143000").mkdir(parents=True)
    saved = {name: model.get_submodule(name).weight.data for name in (QKV, DENSE)}
    (folder / "checkpoint_weights.pickle").write_bytes(pickle.dumps(saved))
    seen, projection = [], model.get_submodule(QKV)
    projection.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0].numpy()))
    with torch.no_grad():
        projection.bias.zero_()
        cache = model(torch.tensor([[5, 600, 7000]]), use_cache=True).past_key_values
    qkv = pythia.metrics("weights", "14m", root=tmp_path).get(143_000, QKV)
    values = np.einsum("hsd,td->hts", pythia.value_weights(qkv, 4), seen[0])
    np.testing.assert_allclose(values, cache.layers[1].values[0], atol=1e-4)


@pytest.fixture
def root(tmp_path):
    return write_run(tmp_path / "run", "mine", STEPS)


def gradients(step, layer=DENSE):
    return [tensors("gradients", step, g)[layer] for g in gradient_steps(step)]


def ov_gradients(step):
    w = tensors("weights", step)
    pairs = zip(gradients(step, QKV), gradients(step), strict=True)
    return [
        (circuits(w[QKV], dense, 2) + circuits(qkv, w[DENSE], 2)).sum(0) for qkv, dense in pairs
    ]


def weight(step, layer=DENSE):
    return tensors("weights", step)[layer]


@pytest.mark.parametrize(
    ("metric", "options", "expected"),
    [
        ("cka", {}, lambda s: cka(*(tensors("activations", each)[DENSE] for each in (s, 200)))),
        (
            "cka",
            {"kind": "weights", "steps": [0, 200], "reference": 10},
            lambda s: cka(weight(s), weight(10)),
        ),
        ("effective_rank", {}, lambda s: rank(weight(s))),
        (
            "proportional_effective_rank",
            {"kind": "gradients"},
            lambda s: np.mean([rank(g) for g in gradients(s)]) / 4,
        ),
        ("gradient_similarity", {}, lambda s: similarity(gradients(s))),
        ("norm", {}, lambda s: np.linalg.norm(weight(s))),
        (
            "effective_rank",
            {"ov": True, "num_heads": 2},
            lambda s: rank(circuits(weight(s, QKV), weight(s), 2).sum(0)),
        ),
        (
            "gradient_similarity",
            {"ov": True, "num_heads": 2},
            lambda s: similarity(ov_gradients(s)),
        ),
    ],
)
def test_tables(root, metric, options, expected):
    seen = []
    table = pythia.analyze(
        metric, "mine", root=root, progress=lambda *both: seen.append(both), **options
    )
    assert table.steps == options.get("steps", STEPS)
    row = table.values[
        table.names.index(DENSE.replace("dense", "ov") if "ov" in options else DENSE)
    ]
    np.testing.assert_allclose(row, [expected(step) for step in table.steps], atol=1e-5)
    assert seen[-1][0] == seen[-1][1] > 0


def test_iterators_and_odd_layers(root):
    table = pythia.analyze("cka", "mine", root=root, steps=0, layers=iter([DENSE]), reference=10)
    assert table.names == [DENSE]
    saved = {"cube": np.ones((2, 2, 3)), "empty": np.ones((0, 2)), "complex": np.ones(2, "c8")}
    (root / "models/mine/checkpoint_0/checkpoint_weights.pickle").write_bytes(pickle.dumps(saved))
    assert pythia.analyze("norm", "mine", root=root, steps=0, layers="empty").values == [[0]]
    with pytest.warns(DataWarning, match="measures 'cube' .* as a matrix of 2 rows and 2 x 3"):
        table = pythia.analyze("effective_rank", "mine", root=root, steps=0, layers="c*e")
    assert table.values == pytest.approx(1, abs=1e-4)
    with pytest.raises(DataError, match="'complex' is complex64"):
        pythia.metrics("weights", "mine", root=root, steps=0, layers="complex").to_dataset()


def test_the_progress_of_ov_gradients_counts_the_weights(root):
    seen = []
    options = {"kind": "gradients_mini", "ov": True, "num_heads": 2, "steps": 10}
    pythia.analyze("norm", "mine", root=root, progress=lambda *both: seen.append(both), **options)
    files, blocks, attention = 3, 2, (12 + 4) * 4 * 4
    assert seen[-1] == (files * blocks * attention,) * 2


def test_what_has_no_value_is_said(root):
    with pytest.warns(DataWarning, match="one gradient at step 200"):
        table = pythia.analyze("gradient_similarity", "mine", root=root, gradient_steps=[0, 1, 200])
    assert table.steps == [0]
    diverged = {name: value * np.inf for name, value in tensors("weights", 0).items()}
    (root / "models/mine/checkpoint_10/checkpoint_weights.pickle").write_bytes(
        pickle.dumps(diverged)
    )
    with pytest.warns(DataWarning, match="NaN or infinity at step 10"):
        table = pythia.analyze("effective_rank", "mine", root=root, layers=DENSE)
    assert json.loads(table.to_json())[1]["effective_rank"] is None
    with pytest.raises(DataError, match="Give num_heads"):
        pythia.analyze("norm", "mine", root=root, ov=True)


def test_commands(root, tmp_path, command):
    pytest.importorskip("matplotlib")
    analyze = "pythia", "analyze", "effective-rank", "mine", "--root", root
    status, printed, _ = command(*analyze, "--layers", DENSE, "--steps", "10")
    (row,) = csv.DictReader(printed.splitlines())
    assert (status, float(row["effective_rank"])) == (0, pytest.approx(rank(weight(10))))
    outputs = "-o", tmp_path / "a.json", "-o", tmp_path / "a.svg"
    assert command(*analyze, *outputs)[1].count("Wrote") == 2
    assert len(json.loads((tmp_path / "a.json").read_text())) == 18
    assert "exists" in command(*analyze, *outputs)[2]
    assert "must end in" in command(*analyze, "-o", "a.txt")[2]
    printed = command(
        "pythia", "evals", "mine", "--root", root, "--json", "-o", tmp_path / "b.png"
    )[1]
    assert json.loads(printed)[0] == {"checkpoint_step": 0, "loss": 9, "ppl": 0.5}
    assert (tmp_path / "b.png").read_bytes()[:4] == b"\x89PNG"
