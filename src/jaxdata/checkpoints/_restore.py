"""Fills a model from a checkpoint, each device's slice straight from the files."""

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
    """A new model like `like`, with the checkpoint's weights; for Linen, its variables.

    Parameters take the dtypes and shardings that `like` carries, and a host reads only the slices
    that its devices hold.

    Args:
        path: What `read` takes or returns, or a mapping of arrays such as a `state_dict()`. Those
            may be tracers, under `jit`, `vmap` and `grad`.
        like: An NNX module, `(Linen module, *example inputs)`, or any tree of arrays, such as an
            Equinox model. It may be abstract, or a function of no arguments that makes the model.
        rules: From Flax paths to torch paths or expressions; or the file that holds them.
        rename: From torch's module paths to others, before the rules: a function, or (pattern,
            replacement) pairs that are applied in order. It does not apply to a Flax checkpoint.
        layouts: By a glob of layers, where a layer's type would mislead: `"conv1d"` for GPT-2's
            Conv1D, or a rule as for `register`.
        ignore: Globs of tensors to leave out.
        keep: Globs of Flax parameters or modules that stay as `like` has them, such as a new head.
        adapter: A PEFT LoRA folder or hub id. By default, one that lies beside the weights is
            applied, as transformers does; False leaves that out.
        rngs: An `nnx.Rngs` or a seed, from which each of the model's random streams gets its key.
        mesh: For parameters that are only annotated; by default that of `jax.set_mesh`. Those
            with no annotation are replicated on it.
        key, storage_options: As for `read`.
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
