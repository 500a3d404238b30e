"""Lowers device code for TPU and GPU pods. That proves lowering, and not compilation.

To cover a new transform, add it to `CASES`.
"""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxdata import pythia, tokens, weights
from jaxdata._demo.training import Trainer
from jaxdata.models import DecoderConfig
from tests.helpers import DATA

ROWS, LENGTH, VOCABULARY = 512, 256, 1024


def pack_and_unpack(ids, lengths):
    packed = tokens.pack_batch(ids, lengths, rows=128, length=LENGTH)
    return packed.batch, packed.unpack(packed.pack(ids))


def training_step(array):
    trainer = Trainer(DecoderConfig(vocab_size=VOCABULARY))
    state = jax.eval_shape(lambda: trainer.initial_state(0))
    state = jax.tree.map(lambda leaf: array(leaf.shape, leaf.dtype, P()), state)
    batch = {key: array() for key in ("input_ids", "target_ids", "segment_ids", "positions")}
    return trainer.step, state, batch | {"target_weights": array(dtype=jnp.float32)}


def weight_tokens(array):
    tokenizer = weights.fit(DATA / "rpg/zoo", token_size=16, granularity="row")
    given = array((ROWS, tokenizer.num_tokens, 16), jnp.float32, P("data", None, "model"))
    return jax.grad(lambda tokens: tokenizer.encode(tokenizer.decode(tokens)).sum()), given


def matrix(array, height=1):
    return array((height * LENGTH, LENGTH), jnp.float32)


# Each is given a maker of abstract arrays, and returns a function and its arguments.
CASES = {
    "segment_ids": lambda array: (functools.partial(tokens.segment_ids, eos_id=0), array()),
    "positions": lambda array: (tokens.positions, array()),
    "attention_mask": lambda array: (tokens.attention_mask, array()),
    "cross_entropy": lambda array: (
        jax.value_and_grad(tokens.cross_entropy),
        array((ROWS, LENGTH, VOCABULARY), jnp.bfloat16, P("data", None, "model")),
        array(spec=P("data")),
    ),
    "pack_batch": lambda array: (pack_and_unpack, array(), array((ROWS,), spec=P("data"))),
    "sincos_1d": lambda array: (functools.partial(weights.sincos_1d, width=8), array()),
    "sincos_2d": lambda array: (
        functools.partial(weights.sincos_2d, width=8),
        array((ROWS, LENGTH, 2)),
    ),
    "cka": lambda array: (pythia.cka, matrix(array), matrix(array)),
    "effective_rank": lambda array: (pythia.effective_rank, matrix(array)),
    "debiased cka": lambda array: (
        functools.partial(pythia.cka, debiased=True),
        matrix(array),
        matrix(array),
    ),
    "debiased cka of many rows": lambda array: (
        functools.partial(pythia.cka, debiased=True),
        matrix(array, 3),
        matrix(array, 3),
    ),
    "pwcca": lambda array: (pythia.pwcca, matrix(array, 3), matrix(array, 3)),
    "distance": lambda array: (pythia.distance, matrix(array), matrix(array)),
    **{
        name: lambda array, name=name: (getattr(pythia, name), matrix(array))
        for name in [
            "stable_rank",
            "condition_number",
            "nuclear_norm",
            "spectral_norm",
            "gini",
            "hoyer",
        ]
    },
    "gradient_similarity": lambda array: (pythia.gradient_similarity, matrix(array)),
    "value_weights": lambda array: (lambda qkv: pythia.value_weights(qkv, 4), matrix(array, 3)),
    "ov_circuit": lambda array: (
        lambda *m: pythia.ov_circuit(*m, 4),
        matrix(array, 3),
        matrix(array),
    ),
    "ov_gradient": lambda array: (
        lambda *m: pythia.ov_gradient(*m, *m, 4),
        matrix(array, 3),
        matrix(array),
    ),
    "weight tokens": weight_tokens,
    "training step": training_step,
}


def test_every_jitted_transform_is_a_case():
    public = [
        (name, getattr(each, name)) for each in (pythia, tokens, weights) for name in each.__all__
    ]
    jitted = {name for name, value in public if hasattr(value, "lower")}
    assert "positions" in jitted
    assert jitted <= CASES.keys()


@pytest.mark.filterwarnings("ignore:Following NumPy automatic rank promotion")
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("name", CASES)
def test_lowers_on_256_devices(name, axis_type):
    mesh = AbstractMesh((64, 4), ("data", "model"), (axis_type,) * 2)

    def array(shape=(ROWS, LENGTH), dtype=jnp.int32, spec=P("data", "model")):  # noqa: B008
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))

    function, *arguments = CASES[name](array)
    with jax.sharding.use_abstract_mesh(mesh):
        exported = jax.export.export(jax.jit(function), platforms=["tpu", "cuda"])(*arguments)
    assert (exported.nr_devices, exported.platforms) == (256, ("tpu", "cuda"))
