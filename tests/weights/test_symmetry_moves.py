"""Permuting and aligning, on parameters in each form."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxdata import DataError, weights
from tests.weights.symmetric_models import MODELS, Mlp, X, distance, leaves, randomized


@functools.cache
def case(name):
    make, x = MODELS[name]
    model = randomized(make())
    return model, weights.symmetry(model, x), x


def test_every_order_is_about_as_likely():
    model = randomized(Mlp(3))
    symmetry, state = weights.symmetry(model, X), nnx.to_pure_dict(nnx.state(model))
    keys = jax.random.split(jax.random.key(0), 600)
    on_device = jax.vmap(lambda key: symmetry.permute(state, key)["layers"][0]["bias"])(keys)
    on_host = jax.device_get(state)
    seeded = [symmetry.permute(on_host, seed)["layers"][0]["bias"] for seed in range(600)]
    for biases in on_device, seeded:
        counts = np.unique(np.asarray(biases), axis=0, return_counts=True)[1]
        assert len(counts) == 6
        assert counts.min() > 70


def test_each_head_has_its_own_order_of_units():
    model, symmetry, _ = case("transformer")
    old, new = (np.asarray(x.layers.v.bias[...]) for x in (model, symmetry.permute(model, 0)))
    places = np.array([old.ravel().tolist().index(x) for x in new.ravel().tolist()]).reshape(4, 5)
    assert (np.ptp(places // 5, axis=1) == 0).all()
    assert len(np.unique(places % 5, axis=0)) > 2


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_under_jit_and_vmap(name):
    model, symmetry, x = case(name)
    keys = jax.random.split(jax.random.key(0), 3)

    @jax.jit
    def both(model, keys):
        models = jax.vmap(symmetry.permute, (None, 0))(model, keys)
        return models, jax.vmap(lambda each: each(x))(models)

    models, results = both(model, keys)
    np.testing.assert_allclose(results, np.stack([model(x)] * 3), rtol=1e-4, atol=1e-4)
    assert distance(jax.tree.map(lambda x: x[2], models), symmetry.permute(model, keys[2])) == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    "options",
    [
        {"token_size": 16},
        {"token_size": 13, "granularity": "row"},
        {"token_size": 13, "granularity": "flat"},
    ],
)
def test_tokens_move_as_their_parameters_do(name, options):
    model, symmetry, x = case(name)
    tokenizer = weights.fit([model], **options)
    tokens, key = np.asarray(tokenizer.encode(model)), jax.random.key(4)
    expected = tokenizer.encode(symmetry.permute(model, key))
    np.testing.assert_array_equal(symmetry.permute(tokens, key, tokenizer=tokenizer), expected)
    permute = jax.jit(functools.partial(symmetry.permute, tokenizer=tokenizer))
    batch = permute(np.stack([tokens] * 2), key)
    assert not np.array_equal(*batch)
    for each in batch:
        other = nnx.merge(nnx.graphdef(model), tokenizer.decode(each))
        np.testing.assert_allclose(other(x), model(x), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_shardings_stay(kind):
    model, symmetry, _ = case("mlp")
    mesh, key = jax.make_mesh((2,), ("x",), (kind,)), jax.random.key(0)

    def place(array, *axes):
        return jax.device_put(array, NamedSharding(mesh, P(*axes)))

    placed = jax.tree.map(lambda x: place(x, *[None] * (x.ndim - 1), "x"), model)
    other = symmetry.permute(placed, key)
    assert distance(other, symmetry.permute(model, key)) == 0
    assert other.layers[1].kernel[...].sharding == placed.layers[1].kernel[...].sharding
    tokenizer = weights.fit([model], token_size=8)
    tokens = jnp.stack([tokenizer.encode(model)] * 4)
    permute = jax.jit(functools.partial(symmetry.permute, tokenizer=tokenizer))
    moved = permute(place(tokens, "x"), key)
    np.testing.assert_array_equal(moved, permute(tokens, key))
    assert moved.sharding.is_equivalent_to(place(tokens, "x").sharding, 3)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("seed", range(3))
def test_aligning_undoes_a_permutation_despite_noise(name, seed):
    model, symmetry, _ = case(name)
    rng = np.random.default_rng(seed)
    near = jax.tree.map(lambda x: np.asarray(x) + rng.normal(0, 0.02, x.shape).astype("f4"), model)
    assert distance(symmetry.align(symmetry.permute(near, seed), model, seed=seed), near) == 0


@pytest.mark.parametrize("name", MODELS)
def test_aligning_keeps_the_function_and_ends_at_a_fixed_point(name):
    reference, symmetry, x = case(name)
    model = randomized(MODELS[name][0](), 1)
    aligned = symmetry.align(model, reference)
    np.testing.assert_allclose(aligned(x), model(x), rtol=1e-4, atol=1e-4)
    assert distance(aligned, reference) < 0.9 * distance(model, reference)
    assert distance(symmetry.align(aligned, reference, seed=5), aligned) == 0


@pytest.mark.parametrize("seed", range(3))
def test_no_order_of_one_layer_is_nearer(seed):
    model, reference = randomized(Mlp(5, 5), seed), randomized(Mlp(5, 5), 9)
    aligned, wanted = leaves(weights.symmetry(model, X).align(model, reference)), leaves(reference)
    for at in 0, 2:  # The leaves are each layer's bias and kernel.
        bias, kernel, _, following = aligned[at : at + 4]
        costs = [
            np.square(bias[order] - wanted[at]).sum()
            + np.square(kernel[:, order] - wanted[at + 1]).sum()
            + np.square(following[order] - wanted[at + 3]).sum()
            for order in map(list, itertools.permutations(range(5)))
        ]
        assert np.argmin(costs) == 0


def test_some_tensors_alone():
    model, symmetry, x = case("mlp")
    tokenizer = weights.fit([model], token_size=8, exclude="layers.2.*")
    tokens = tokenizer.encode(model)
    with pytest.raises(DataError, match=r"layers\.2\.kernel' is missing.*symmetry\.only"):
        symmetry.permute(tokens, 0, tokenizer=tokenizer)
    part, other = symmetry.only(tokenizer), nnx.clone(model)
    nnx.update(other, tokenizer.decode(part.permute(tokens, 0, tokenizer=tokenizer)))
    assert (part.sizes, distance(other, model) > 1) == ((8,), True)
    np.testing.assert_allclose(other(x), model(x), atol=1e-5)


def test_mistakes():
    model, symmetry, _ = case("mlp")
    tokenizer = weights.fit([model], token_size=8)
    broken = jax.tree.map(lambda x: x * np.nan, model)
    calls = {
        "has the shape": lambda: symmetry.permute(Mlp(8, 7), 0),
        "derive it with rules": lambda: symmetry.permute({"0.weight": np.ones((8, 5))}, 0),
        "give their tokenizer": lambda: symmetry.permute(tokenizer.encode(model), 0),
        "For windows": lambda: symmetry.permute(np.ones((2, 8)), 0, tokenizer=tokenizer),
        "key must be": lambda: symmetry.permute(model, None),
        "outside jit": lambda: jax.jit(symmetry.align)(model, model),
        "The reference.*NaN": lambda: symmetry.align(model, broken),
        "Give inputs": lambda: weights.symmetry(model),
    }
    for message, call in calls.items():
        with pytest.raises(DataError, match=message):
            call()


def test_moments_follow_a_model_with_running_statistics():
    reference, symmetry, _ = case("cnn")
    model = randomized(MODELS["cnn"][0](), 1)
    moments = symmetry.align(nnx.state(model, nnx.Param), reference, by=model)
    assert distance(moments, nnx.state(symmetry.align(model, reference), nnx.Param)) == 0
