"""Zoos of torch files that are aligned, or permuted in each epoch."""

import itertools
import pickle

import numpy as np
import pytest

import jaxdata
from jaxdata import DataError, checkpoints, weights
from jaxdata._util.fingerprint import fingerprint
from jaxdata.weights._symmetry import matching, zoos
from tests.helpers import DATA
from tests.weights.symmetric_models import Mlp, X

SHAPES = {"0.weight": (8, 5), "0.bias": (8,), "2.weight": (6, 8), "2.bias": (6,)}
SHAPES |= {"4.weight": (2, 6), "4.bias": (2,)}
RULES = {"layers.0": "0", "layers.1": "2", "layers.2": "4"}


def state_dict(seed):
    rng = np.random.default_rng(seed)
    return {name: rng.standard_normal(shape, np.float32) for name, shape in SHAPES.items()}


def results(state):
    x = X
    for layer in "02":
        x = np.maximum(x @ state[f"{layer}.weight"].T + state[f"{layer}.bias"], 0)
    return x @ state["4.weight"].T + state["4.bias"]


@pytest.fixture(scope="module")
def symmetry():
    return weights.symmetry(Mlp(8, 6), X, rules=RULES)


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zoo")
    for seed in range(4):
        checkpoints.write(state_dict(seed), folder / f"{seed}.pt")
    return [str(folder / f"{seed}.pt") for seed in range(4)]


@pytest.fixture(scope="module")
def tokenizer(paths):
    return weights.fit(paths, token_size=7)


@pytest.mark.parametrize("reference", [2, "path", "dict"])
def test_an_aligned_zoo_has_the_aligned_models(symmetry, paths, tokenizer, reference):
    given = {"path": paths[2], "dict": state_dict(2)}.get(reference, reference)
    zoo = weights.zoo(paths, tokenizer, condition=np.arange(4) * 10)
    aligned = pickle.loads(pickle.dumps(symmetry.align(zoo, given)))
    for number, path in enumerate(paths):
        expected = tokenizer.encode(symmetry.align(path, paths[2]))
        np.testing.assert_allclose(aligned[number]["tokens"], expected, atol=1e-6)
        assert np.array_equal(aligned[number]["tokens"], zoo[number]["tokens"]) == (number == 2)
        assert aligned[number]["condition"] == number * 10
    assert len({zoo.fingerprint, aligned.fingerprint, symmetry.align(zoo, 0).fingerprint}) == 3


def test_a_run_is_aligned_by_its_last_checkpoint(symmetry, paths, tokenizer):
    zoo = weights.zoo(paths, tokenizer, condition=[7, 8, 7, 8])
    aligned = symmetry.align(zoo, 3, groups="condition")
    expected = symmetry.align(paths[0], paths[3], by=paths[2])
    np.testing.assert_allclose(aligned[0]["tokens"], tokenizer.encode(expected), atol=1e-6)
    np.testing.assert_array_equal(aligned[1]["tokens"], zoo[1]["tokens"])
    last = symmetry.align(paths[2], paths[3])["0.bias"].tolist()
    order = [state_dict(2)["0.bias"].tolist().index(each) for each in last]
    np.testing.assert_array_equal(expected["0.bias"], state_dict(0)["0.bias"][order])


def test_a_model_is_aligned_only_once(symmetry, paths, tokenizer, cache, monkeypatch):
    monkeypatch.setattr(zoos, "_FEWEST_CACHED", 0)
    first = symmetry.align(weights.zoo(paths, tokenizer), 0)
    monkeypatch.delattr(matching, "matching_shifts")
    again = symmetry.align(weights.zoo(paths[::-1], tokenizer), paths[0])
    np.testing.assert_array_equal(again.read([0, 1])["tokens"], first.read([3, 2])["tokens"])


@pytest.mark.parametrize("window", [None, 4])
def test_each_epoch_has_new_equivalents(symmetry, paths, tokenizer, window):
    zoo = symmetry.permute(weights.zoo(paths, tokenizer, window=window), 0)
    seen = set()
    for batch in jaxdata.loader(zoo, len(zoo), seed=1, epochs=3):
        for model in range(4):
            own = batch["mask"].any(-1) & (batch["checkpoint_id"] == model)[:, None]
            tokens = batch["tokens"][own][np.argsort(batch["token_index"][own])]
            got, expected = results(tokenizer.decode(tokens)), results(state_dict(model))
            np.testing.assert_allclose(got, expected, atol=1e-4)
            seen.add(tokens.tobytes())
    assert len(seen) == 12


def test_a_permuted_zoo_resumes_exactly_when_split_and_mixed(symmetry, paths, tokenizer):
    def batches(seed=0, **options):
        zoo = symmetry.permute(symmetry.align(weights.zoo(paths, tokenizer), 0), seed)
        part = jaxdata.select(zoo, [1, 3])
        return iter(jaxdata.loader(jaxdata.mix({"a": part}, {"a": 1}, size=12), 3, **options))

    whole = [batch["tokens"] for batch in batches()]
    assert len(np.unique(np.concatenate(whole), axis=0)) == 12
    list(itertools.islice(first := batches(), 2))
    (resumed := batches(threads=2)).set_state(first.get_state())
    np.testing.assert_array_equal([batch["tokens"] for batch in resumed], whole[2:])
    with pytest.raises(DataError):
        batches(seed=1).set_state(first.get_state())


def test_the_stored_symmetry_and_its_order_stay():
    stored = weights.load_symmetry(DATA / "symmetry_v1.json")
    models = [{n: np.arange(np.prod(s), dtype="f4").reshape(s) for n, s in SHAPES.items()}]
    tokenizer = weights.fit(models, token_size=7)
    zoo = stored.permute(plain := weights.zoo(models, tokenizer), 5)
    (batch,) = jaxdata.loader(zoo, 2, epochs=2)
    orders = [tokenizer.decode(each)["0.bias"].round().astype(int) for each in batch["tokens"]]
    assert ["".join(map(str, each)) for each in orders] == ["53741026", "46752301"]
    assert stored.permute(models[0], 5)["2.bias"].tolist() == [3, 4, 2, 5, 0, 1]
    assert zoo.fingerprint == fingerprint("permuted", plain.fingerprint, stored.fingerprint, 5)


def test_mistakes(symmetry, paths, tokenizer):
    zoo = weights.zoo(paths, tokenizer)
    with pytest.raises(DataError, match="the zoo has 4"):
        symmetry.align(zoo, 4)
    with pytest.raises(DataError, match="Align the original"):
        symmetry.align(symmetry.permute(zoo, 0), 0)
    with pytest.raises(DataError, match="split it after"):
        symmetry.permute(jaxdata.select(zoo, [0]), 0)
    with pytest.raises(DataError, match="derive it with rules"):
        weights.symmetry(Mlp(8, 6), X).permute(zoo, 0)
