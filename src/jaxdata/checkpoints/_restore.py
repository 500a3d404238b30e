"""`restore`, which fills a model from a checkpoint and reads only each device's own slices."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from jaxdata.checkpoints._layers.layouts import LayerRule
from jaxdata.checkpoints._rules.conventions import Conventions
from jaxdata.checkpoints._rules.names import Rename
from jaxdata.checkpoints._rules.table import GivenRules
from jaxdata.checkpoints._weights import AdapterLike, WeightsLike, weights_of

if TYPE_CHECKING:
    import jax


def restore(
    path: WeightsLike,
    like: Any,
    *,
    rules: GivenRules | None = None,
    rename: Rename | None = None,
    layouts: Mapping[str, str | LayerRule] | None = None,
    ignore: Sequence[str] = (),
    keep: Sequence[str] = (),
    adapter: AdapterLike = None,
    rngs: Any = None,
    mesh: "jax.sharding.Mesh | None" = None,
    key: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Any:
    """Loads a checkpoint's weights into a new model with the structure of `like`.

    Each tensor is converted to the layout of its Flax layer. Parameters get the dtypes and
    shardings of `like`, and each host reads only the slices that its devices hold.

    >>> import numpy as np
    >>> from flax import nnx
    >>> state = {"fc.weight": np.ones((2, 3), "float32"), "fc.bias": np.zeros(2, "float32")}
    >>> like = nnx.Dict(head=nnx.Linear(3, 2, rngs=nnx.Rngs(0)))
    >>> restore(state, like, rules={"head": "fc"}).head.kernel.shape
    (3, 2)

    Args:
        path: The weights: a path or hub id, a `Checkpoint`, a `Trace`, or a mapping of arrays such
            as a `state_dict()`. The arrays may be tracers, so this works under `jit`, `vmap` and
            `grad`.
        like: The model: an NNX module, `(linen_module, *example_inputs)`, or any pytree of arrays,
            such as an Equinox model. It may be abstract, or a function of no arguments that builds
            the model.
        rules: A dict from Flax paths to torch paths or expressions, or the path of a rules file. A
            parameter with no rule is looked up under its own name.
        rename: Changes torch's module paths before the rules apply. It is a function of a path, or
            (regular expression, replacement) pairs that are applied in order. It does not apply to
            a Flax checkpoint.
        layouts: Overrides the layout of the layers that match a glob pattern, where the layer's
            type would give the wrong one. Each value is `"conv1d"` for GPT-2's Conv1D, `"linear"`,
            or a rule as for `register`.
        ignore: Glob patterns of torch tensors to leave out.
        keep: Glob patterns of Flax parameters or modules that keep the values they have in `like`,
            such as a new head.
        adapter: The folder or hub id of a PEFT LoRA adapter to apply. By default, an adapter in the
            same folder as the weights is applied, as in transformers. False leaves it out.
        rngs: An `nnx.Rngs` or a seed, from which each of the model's random streams gets its key.
        mesh: The mesh for parameters that have only a sharding annotation. Those with no annotation
            are replicated on it. The default is the mesh of `jax.set_mesh`.
        key: The part of the checkpoint to read, as for `read`.
        storage_options: Options for fsspec, if a path is a URL.

    Returns:
        A new model of the same kind as `like`. For Linen, it is the module's variables.

    Raises:
        DataError: If a tensor is missing, unused or of the wrong shape. The message lists all such
            problems.
    """
    import jax

    from jaxdata.checkpoints import _placing
    from jaxdata.checkpoints._matching.models import target_of
    from jaxdata.checkpoints._suggesting.advice import match

    weights = weights_of(path, key=key, adapter=adapter, storage_options=storage_options)
    target, mesh = target_of(like), _placing.current_mesh(mesh)
    matched = match(weights, target, Conventions(rename, layouts, ignore, rules, keep))
    arrays = _placing.other_state(target, rngs)
    for name, value in _placing.initial_values(target, list(matched.kept), rngs).items():
        sharding = _placing.sharding_of(name, target.leaves[name], mesh)
        arrays[name] = (
            value if isinstance(value, jax.core.Tracer) else jax.device_put(value, sharding)
        )
    arrays |= _placing.parameters(matched.recipes, matched.offer.tensors, target.leaves, mesh)
    return target.build(arrays)
