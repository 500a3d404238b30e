"""Each measure against another formula for it, in float64."""

import functools
import itertools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxdata import DataError, DataWarning, checkpoints, pythia


def unbiased_hsic(x, y):
    """Equation 5 of Song et al., 2012."""
    k, m, n = x @ x.T, y @ y.T, len(x)
    k, m = k - np.diag(np.diag(k)), m - np.diag(np.diag(m))
    return np.trace(k @ m) + k.sum() * m.sum() / (n - 1) / (n - 2) - 2 * (k @ m).sum() / (n - 2)


def debiased_cka(x, y):
    x, y = np.float64(x), np.float64(y)
    return unbiased_hsic(x, y) / np.sqrt(unbiased_hsic(x, x) * unbiased_hsic(y, y))


def pwcca(x, y):
    """By the eigenvectors of the covariances, where ours uses orthonormal bases."""
    x, y = (np.float64(m) - np.float64(m).mean(0) for m in (x, y))
    squares, vectors = np.linalg.eig(
        np.linalg.solve(x.T @ x, x.T @ y) @ np.linalg.solve(y.T @ y, y.T @ x)
    )
    best = np.argsort(-squares.real)[: min(x.shape[1], y.shape[1])]
    variates = x @ vectors.real[:, best]
    weights = np.abs((variates / np.linalg.norm(variates, axis=0)).T @ x).sum(1)
    return weights @ np.sqrt(squares.real[best]) / weights.sum()


def gini(x):
    x = np.abs(x).ravel()
    return np.abs(x[:, None] - x).mean() / 2 / x.mean()


def hoyer(x):
    return (x.size**0.5 - np.abs(x).sum() / np.linalg.norm(x)) / (x.size**0.5 - 1)


FORMULAS = {
    "stable_rank": lambda m: (np.linalg.norm(m) / np.linalg.norm(m, 2)) ** 2,
    "condition_number": np.linalg.cond,
    "nuclear_norm": lambda m: np.linalg.norm(m, "nuc"),
    "spectral_norm": lambda m: np.linalg.norm(m, 2),
    "gini": gini,
    "hoyer": hoyer,
}


@settings(max_examples=10)
@given(
    sizes=st.sampled_from([(9, 30, 12), (60, 5, 7)]),
    scale=st.sampled_from([1e-25, 1.0, 1e25]),
    seed=st.integers(0, 99),
)
def test_measures_match_other_formulas_at_any_scale(sizes, scale, seed):
    rng, (rows, a, b) = np.random.default_rng(seed), sizes
    x = rng.normal(size=(rows, a)) * rng.uniform(0.2, 2, a) + 1
    y = x @ rng.normal(size=(a, b)) + 2 * rng.normal(size=(rows, b))
    x, y = np.float32(scale * x), np.float32(scale * y)
    for name, formula in FORMULAS.items():
        expected = pytest.approx(formula(np.float64(x)), rel=1e-4, abs=0)
        assert float(getattr(pythia, name)(x)) == expected, name
    assert pythia.cka(x, y, debiased=True) == pytest.approx(debiased_cka(x, y), abs=1e-4)
    for one, other in itertools.permutations((x, y)) if rows > a else ():
        assert pythia.pwcca(one, other) == pytest.approx(pwcca(one, other), abs=1e-4)
    moved = np.linalg.norm(np.float64(x) - x[::-1])
    assert float(pythia.distance(x, x[::-1])) == pytest.approx(moved, rel=1e-5, abs=0)


def test_zeros_nan_and_batches():
    x = np.random.default_rng(0).standard_normal((3, 60, 5), np.float32)
    zeros, broken = 0 * x[0], x[0].copy()
    broken[7, 2] = np.nan
    for name in FORMULAS:
        function = getattr(pythia, name)
        assert function(zeros) == (np.inf if name == "condition_number" else 0), name
        assert np.isnan(function(broken)), name
    np.testing.assert_allclose(pythia.nuclear_norm(x), np.linalg.norm(x, "nuc", (1, 2)), 1e-5)
    debiased = jax.tree_util.Partial(pythia.cka, debiased=True)
    for function, formula in (pythia.pwcca, pwcca), (debiased, debiased_cka):
        assert function(zeros, x[0]) == 0
        assert np.isnan(function(broken, x[0]))
        np.testing.assert_allclose(function(x, x[:1]), [formula(m, x[0]) for m in x], atol=1e-4)


def test_pwcca_passes_over_dead_and_repeated_units():
    x, y = np.random.default_rng(0).standard_normal((2, 60, 4), np.float32)
    with_dead = np.hstack([x, np.zeros((60, 1), np.float32)])
    with_repeat = np.hstack([y, y[:, :1] + y[:, 1:2]])
    assert pythia.pwcca(with_dead, with_repeat) == pytest.approx(pwcca(x, y), abs=1e-4)


def test_too_few_rows():
    with pytest.raises(DataError, match="would be 1 for any values"):
        pythia.pwcca(np.ones((5, 4)), np.ones((5, 2)))
    with pytest.raises(DataError, match="at least four rows"):
        pythia.cka(np.ones((3, 4)), np.ones((3, 2)), debiased=True)


def saved(folder, steps):
    for step, tensors in steps.items():
        checkpoints.write(tensors, folder / f"step_{step}.safetensors")
    return pythia.run(folder)


def recorded(folder, activations):
    with pythia.Recorder(folder) as recorder:
        for step, each in enumerate(activations):
            recorder.record(step, {"w": np.ones(2)}, activations={"a": each})
    return pythia.run(folder)


def test_noise_at_the_published_shape_is_warned_of(tmp_path):
    noise = np.random.default_rng(0).standard_normal((2, 128, 512), np.float32)
    run = recorded(tmp_path / "noise", noise)
    with pytest.warns(DataWarning, match="CKA of 0.80, and -?0.0. without the bias.*debiased_cka"):
        assert pythia.analyze("cka", run).values[0, 0] == pytest.approx(0.8, abs=0.01)
    assert pythia.analyze("debiased_cka", run).values[0] == pytest.approx([0, 1], abs=0.03)
    # The same shape is no problem where a few directions hold the variance.
    pythia.analyze("cka", recorded(tmp_path / "low", noise[..., :2] @ noise[0, :2]))
    with pytest.warns(DataWarning, match="even noise would have a high PWCCA"):
        pythia.analyze("pwcca", recorded(tmp_path / "narrow", noise[..., :30]))


def test_kernels_of_both_layouts_give_the_same_values_and_vectors_are_passed_over(tmp_path):
    rng = np.random.default_rng(0)
    conv, query = rng.normal(size=(6, 2, 3, 3)), rng.normal(size=(6, 5))
    vectors = {"conv.bias": np.ones(6), "cls_token": np.ones((1, 1, 5))}
    torch = {"conv.weight": conv, "query.weight": query, "table": query[None]}
    flax = {"conv.kernel": conv.transpose(2, 3, 1, 0), "query.kernel": query.T.reshape(5, 2, 3)}
    expected = [FORMULAS["stable_rank"](m) for m in (conv.reshape(6, -1), query, query)]
    for name, tensors in {"torch": torch, "flax": flax | {"table": query[None]}}.items():
        run = saved(tmp_path / name, {0: tensors | vectors})
        table = pythia.analyze("stable_rank", run)
        np.testing.assert_allclose(table.values[:, 0], expected, rtol=1e-5)
        assert len(pythia.analyze("gini", run).names) == 5
    with pytest.raises(DataError, match="stable_rank measures matrices.* none among conv.bias"):
        pythia.analyze("stable_rank", run, layers="*.bias")


def test_each_pixel_of_a_conv_activation_is_a_row(tmp_path):
    maps = np.random.default_rng(0).standard_normal((2, 5, 4, 3, 2), np.float32)
    table = pythia.analyze("debiased_cka", recorded(tmp_path, maps))
    assert table.values[0, 0] == pytest.approx(debiased_cka(*maps.reshape(2, 60, 2)), abs=1e-5)


def test_stacked_layers(tmp_path):
    stack = np.random.default_rng(0).standard_normal((3, 60, 5), np.float32)
    run = saved(tmp_path, {0: {"blocks.up.kernel": stack}})
    with pytest.warns(DataWarning, match="name it in run's stacked"):
        pythia.analyze("spectral_norm", run)
    table = pythia.analyze("spectral_norm", tmp_path, stacked="blocks", layers="*.up")
    assert table.names == [f"blocks.up.kernel#{n}" for n in range(3)]
    np.testing.assert_allclose(table.values[:, 0], np.linalg.norm(stack, 2, (1, 2)), rtol=1e-5)


def test_distances_and_functions_of_ones_own(tmp_path):
    values = {step: np.full((2, 2), 3.0 + step) for step in (0, 1, 5)}
    run = saved(tmp_path, {s: {"a.weight": w, "a.bias": np.zeros(2)} for s, w in values.items()})
    assert pythia.analyze("distance", run).values.tolist() == [[0, 2, 10], [0, 0, 0]]
    table = pythia.analyze("relative_distance", run, steps=5, reference=1)
    assert table.values.tolist() == [[1], [0]]
    assert pythia.analyze("max_norm", run).values[0].tolist() == [3, 4, 8]
    assert pythia.analyze(pythia.stable_rank, run).names == ["a.weight"]

    def corner(w):
        return w[0, 0] if w.ndim == 2 else None

    assert pythia.analyze(corner, run).to_csv().split()[:2] == [
        "checkpoint_step,layer_name,corner",
        "0,a.weight,3.0",
    ]
    table = pythia.analyze(lambda w, last: (last - w).max(), run)
    assert (table.metric, table.values[0].tolist()) == ("value", [5, 4, 0])
    for function, message in [
        (lambda w: w, r"'a.weight' at step 0: value must return one real number"),
        (lambda w: "big", "must return one real number"),
        (lambda w: None, "returned None for every layer"),
        (lambda a, b, c: 0, "needs 3"),
    ]:
        with pytest.raises(DataError, match=message):
            pythia.analyze(function, run)
    with pytest.raises(IndexError, match=r"While measuring .*'a.bias' at step 0, of shape \(2,\)"):
        pythia.analyze(lambda w: w[0, 0], run)


def test_each_parameters_own_name_gives_its_layout(tmp_path):
    rng = np.random.default_rng(0)
    conv, fused = rng.normal(size=(8, 4, 3, 3)), rng.normal(size=(8, 24))
    flax = conv.transpose(2, 3, 1, 0)
    tensors = {
        "a.conv.weight": conv,
        "b.kernel": flax,
        "conv2_d.w": flax,
        "stem": conv,
        "c.w": conv,
    }
    attention = {
        "qkv.kernel": fused.reshape(8, 3, 2, 4),
        "out.kernel": fused[:, :8].reshape(2, 4, 8),
    }
    expected = dict.fromkeys(tensors, conv.reshape(8, -1))
    expected |= {"qkv.kernel": fused, "out.kernel": fused[:, :8]}
    with pythia.Recorder(tmp_path / "recorded") as recorder:
        recorder.record(0, tensors | attention)
    checkpoints.write(tensors | attention, tmp_path / "step_0.npz")
    for where in "recorded", "*.npz":
        table = pythia.analyze("stable_rank", tmp_path / where)
        ranks = {name: FORMULAS["stable_rank"](matrix) for name, matrix in expected.items()}
        assert dict(zip(table.names, table.values[:, 0], strict=True)) == pytest.approx(ranks, 1e-5)


@pytest.mark.parametrize(
    ("name", "shape", "matrix"),
    [
        ("layers.q_proj.kernel", (4, 8, 8), "8 x 8 rows and 4 columns"),
        ("layers.o_proj.kernel", (4, 8, 8), "8 rows and 4 x 8 columns"),
        ("layers.query.kernel", (4, 8, 2, 4), "8 x 2 x 4 rows and 4 columns"),
        ("convnext.mlp.kernel", (4, 8, 8), "8 rows and 4 x 8 columns"),
        ("blocks.conv.kernel", (4, 3, 3, 8, 8), "8 rows and 4 x 3 x 3 x 8 columns"),
        ("experts.up.kernel", (2, 2, 8, 8), "8 rows and 2 x 2 x 8 columns"),
        ("conv.weight", (3, 3, 8, 8), "3 rows and 3 x 8 x 8 columns"),
        ("q_einsum.w", (4, 8, 8), "8 rows and 4 x 8 columns"),
    ],
)
def test_axes_in_doubt_are_warned_of_with_the_matrix_that_is_measured(
    tmp_path, name, shape, matrix
):
    run = saved(tmp_path, {0: {name: np.ones(shape, np.float32)}})
    with pytest.warns(DataWarning, match=f"measures '{name}' .* as a matrix of {matrix}"):
        pythia.analyze("spectral_norm", run)


@pytest.mark.parametrize("shape", [(60, 5), (9, 30)])
def test_debiased_cka_keeps_its_digits_beside_a_huge_row(shape):
    x, noise = np.random.default_rng(0).standard_normal((2, *shape), np.float32)
    for row, size in itertools.product((0, 5), (1e3, 1e5)):
        one, other = x.copy(), x + noise
        one[row, 3] = other[row, 3] = size
        expected = pytest.approx(debiased_cka(one, other), abs=1e-4)
        assert pythia.cka(one, other, debiased=True) == expected


def test_a_partial_of_our_function_keeps_its_kind_and_reference(tmp_path):
    maps = np.random.default_rng(0).standard_normal((2, 5, 4, 3, 2), np.float32)
    run, partial = recorded(tmp_path, maps), functools.partial
    for function, name in [
        (partial(pythia.cka, debiased=True), "debiased_cka"),
        (partial(pythia.cka, debiased=False), "cka"),
        (partial(pythia.distance, relative=True), "relative_distance"),
    ]:
        table, expected = pythia.analyze(function, run), pythia.analyze(name, run)
        assert (table.title, table.to_csv()) == (expected.title, expected.to_csv())
    fixed = pythia.analyze(partial(pythia.cka, y=maps[1].reshape(60, 2), debiased=True), run)
    assert fixed.to_csv() == pythia.analyze("debiased_cka", run).to_csv()


def test_channels_that_seem_to_come_first_and_a_start_of_zeros_are_warned_of(tmp_path):
    maps = np.random.default_rng(0).standard_normal((2, 5, 2, 4, 4), np.float32)
    with pytest.warns(DataWarning, match="'a' .* is taken to have its channels last"):
        pythia.analyze("stable_rank", recorded(tmp_path / "a", maps), kind="activations")
    recorder = pythia.Recorder(tmp_path / "b", positions="mean")
    with pytest.warns(DataWarning, match="channels last"), recorder:
        recorder.record(0, {"w": np.ones(2)}, activations={"a": maps[0]})
    run = saved(tmp_path / "c", {step: {"bias": np.full(2, float(step))} for step in (0, 1)})
    with pytest.warns(DataWarning, match="infinite for layers that are all zeros at step 0: bias"):
        pythia.analyze("relative_distance", run)
