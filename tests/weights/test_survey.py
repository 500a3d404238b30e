"""Scaling across a zoo, broken models and mixed architectures."""

import numpy as np
import pytest

import jaxdata
from jaxdata import DataError, DataWarning, checkpoints, weights
from tests.helpers import every_row


def model(seed, width=6, size=1.0):
    """BatchNorm statistics differ far more between these models than within one."""
    rng = np.random.default_rng(seed)
    return {
        "bn.num_batches_tracked": np.array(seed),
        "bn.running_mean": rng.normal(rng.normal(), 0.02, width),
        "bn.running_var": rng.uniform(1, 1.05, width) * rng.uniform(0.2, 3),
        "fc.weight": rng.normal(size=(width, 5)) * size,
    }


def test_scaling_across_the_zoo_gives_each_tensor_unit_variance():
    models = [model(seed) for seed in range(20)]
    assert np.abs(weights.fit(models, token_size=6).encode(models[3])).max() > 20
    tokenizer = weights.fit(models, token_size=6, scaling="zoo")
    tokens = every_row(weights.zoo(models, tokenizer))["tokens"]
    assert tokenizer.tensor_names == tokenizer.names[1:] == tuple(models[0])[1:]
    for number, name in enumerate(tokenizer.tensor_names):
        own = tokens[:, tokenizer.coordinates[:, 0] == number]
        assert own[0].size == models[0][name].size
        np.testing.assert_allclose([own.mean(), own.std(ddof=1)], [0, 1], atol=1e-5)
        np.testing.assert_allclose(tokenizer.decode(tokens[3])[name], models[3][name], atol=1e-5)
    with pytest.raises(DataError, match="scaling"):
        weights.fit(models, scaling="all")


def test_broken_models_are_named_and_can_be_left_out(tmp_path, command):
    for seed, size in enumerate([np.nan, 1, 1, 1e3, 1, np.inf, 1e30, 1, 1]):
        checkpoints.write(model(seed, size=size), tmp_path / f"zoo/{seed}.pt")
    zoo, paths = tmp_path / "zoo", [str(tmp_path / f"zoo/{seed}.pt") for seed in range(9)]
    with pytest.raises(DataError, match=r"0.pt: 'fc.weight' holds NaN.*5.pt.*\(2 of 9\)"):
        weights.fit(zoo)
    with pytest.warns(DataWarning, match=r"3.pt: 'fc.weight' is \d+ times.*6.pt.*\(2 of 7\)"):
        weights.fit(zoo, leave_out=[paths[0], paths[5]])
    (zoo / "8.pt").write_bytes((zoo / "8.pt").read_bytes()[:99])
    found, sound = weights.survey(zoo), [paths[at] for at in (1, 2, 4, 7)]
    assert list(found.problems) == [paths[at] for at in (0, 3, 5, 6, 8)]
    assert found.architectures == [sound]
    tokenizer = weights.fit(zoo, leave_out=found.problems)
    assert tokenizer.fingerprint == weights.fit(sound).fingerprint
    assert weights.zoo(zoo, tokenizer, leave_out=found.problems).paths == sound
    assert "8.pt: it cannot be read" in command("weights", "survey", zoo)[1]
    options = "--leave-out-problems", "--leave-out", sound[0], "--scaling", "zoo"
    assert "Leaving out" in command("weights", "fit", zoo, tmp_path / "t.json", *options)[1]
    saved = weights.load_tokenizer(tmp_path / "t.json")
    assert saved.fingerprint == weights.fit(sound[1:], scaling="zoo").fingerprint


def test_steady_growth_and_biases_that_leave_zero_are_no_outliers():
    growing = [model(seed, size=3.0**seed) for seed in range(9)]
    biases = [model(seed) | {"b": np.full(3, b)} for seed, b in enumerate([0, 0, 1e-4, 1e-4, 0.5])]
    assert weights.survey(growing).problems == weights.survey(biases).problems == {}


def test_mixed_architectures():
    models = [model(seed, width) for seed, width in enumerate([4, 6, 6, 4, 6])]
    with pytest.raises(DataError, match=r"weights\.survey"):
        weights.fit(models)
    groups = weights.survey(models).architectures
    assert groups == [[1, 2, 4], [0, 3]]
    tokenizers = [weights.fit(models, token_size=8, only=group) for group in groups]
    zoos = [
        weights.zoo(models, tokenizer, window=6, only=group)
        for tokenizer, group in zip(tokenizers, groups, strict=True)
    ]
    batch = next(
        iter(
            jaxdata.loader(
                jaxdata.mix(dict(zip("ab", zoos, strict=True)), {"a": 3, "b": 2}, size=5, seed=0), 5
            )
        )
    )
    assert set(batch["source_id"].tolist()) == {0, 1}
    for part, id, tokens in zip(
        batch["source_id"], batch["checkpoint_id"], batch["tokens"], strict=True
    ):
        decoded = tokenizers[part].decode(tokens[: tokenizers[part].num_tokens])
        np.testing.assert_allclose(
            decoded["fc.weight"], models[groups[part][id]]["fc.weight"], atol=1e-5
        )


def test_fit_advises_on_padding(tmp_path, command):
    checkpoints.write({"w": np.arange(300.0), "b": np.arange(10.0)}, tmp_path / "a.pt")
    fit = "weights", "fit", tmp_path / "a.pt", tmp_path / "t.json", "--overwrite"
    assert "--token-size 64 gives 6 tokens with 19.3% padding." in command(*fit)[1]
    assert "--token-size" not in command(*fit, "--token-size", 64)[1]
