import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxdata import tokens
from jaxdata.models import Decoder, DecoderConfig
from tests.helpers import make_mesh

CONFIG = DecoderConfig(vocab_size=50, width=16, num_heads=2)
IDS = np.random.default_rng(0).integers(50, size=(4, 8), dtype=np.int32)
call = nnx.jit(lambda model, *inputs: model(*inputs))
gradients = nnx.jit(nnx.grad(lambda model, ids: tokens.cross_entropy(model(ids), ids)))


def random_model():
    """Filled by NumPy, since JAX's initializers take seconds to compile."""
    rng, like = np.random.default_rng(0), nnx.eval_shape(lambda: Decoder(CONFIG, rngs=nnx.Rngs(0)))
    return jax.tree.map(lambda x: jnp.asarray(rng.standard_normal(x.shape, np.float32) / 3), like)


def test_a_token_sees_only_the_past_of_its_own_segment():
    model = random_model()
    together = call(model, IDS, np.tile([1, 1, 1, 2, 2, 2, 2, 2], (4, 1)))
    np.testing.assert_allclose(together[:, :3], call(model, IDS)[:, :3], atol=1e-5)
    np.testing.assert_allclose(together[:, 3:], call(model, IDS[:, 3:]), atol=1e-5)
    assert not np.allclose(together[:, 3:], call(model, IDS)[:, 3:], atol=1e-2)


@pytest.mark.parametrize("spec", [P("data"), P("data", "model")])
@pytest.mark.slow
def test_gradients_are_the_same_on_an_explicit_mesh(spec):
    expected = gradients(random_model(), IDS)
    mesh = make_mesh((4, 2), AxisType.Explicit)
    with jax.set_mesh(mesh):
        ids = jax.device_put(IDS, NamedSharding(mesh, spec))
        model = jax.device_put(random_model(), NamedSharding(mesh, P()))
        actual = gradients(model, ids)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), actual, expected)
