"""Fills a Flax model from a checkpoint, each device's slice straight from the files."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxdata._files.paths import PathLike
from jaxdata._tensors.checksums import checking, checks_of
from jaxdata._tensors.lazy import Lazy, in_c_order
from jaxdata._tensors.views import cast
from jaxdata._util.threads import map_ahead
from jaxdata.checkpoints._layouts import Rule
from jaxdata.checkpoints._match import Conventions, match
from jaxdata.checkpoints._names import Rename
from jaxdata.checkpoints._read import Checkpoint, opened
from jaxdata.errors import DataError

if TYPE_CHECKING:
    import jax

    from jaxdata.checkpoints._target import Leaf


def restore(
    path: PathLike | Checkpoint,
    like: Any,
    *,
    rename: Rename | None = None,
    layouts: Mapping[str, str | Rule] | None = None,
    ignore: Sequence[str] = (),
    mesh: "jax.sharding.Mesh | None" = None,
    key: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Any:
    """A new model like `like`, with the checkpoint's weights; for Linen, its variables.

    Parameters take the dtypes and shardings that `like` carries, and a host reads only the slices
    that its devices hold. `mesh`, by default that of `jax.set_mesh`, is for parameters that are
    only annotated; those with no annotation are replicated on it. The rest is as for `convert`.
    """
    import jax

    from jaxdata.checkpoints._target import target_of

    checkpoint, target = opened(path, key=key, storage_options=storage_options), target_of(like)
    links = match(checkpoint, target, Conventions(rename, layouts, ignore)).links
    mesh = jax.sharding.get_mesh() if mesh is None else mesh
    tensors, shardings = {}, {}
    for name, leaf in target.leaves.items():
        tensor = links[name].tensor(checkpoint, tuple(leaf.value.shape))
        tensors[name] = cast(tensor, jax.dtypes.canonicalize_dtype(leaf.value.dtype), name)
        shardings[name] = _sharding(name, leaf, mesh)

    # Where all hosts restore together, each verifies its share of the checksums.
    hosts = {device.process_index for each in shardings.values() for device in each.device_set}
    ranks = sorted(hosts | {jax.process_index()})
    checks = list(dict.fromkeys(checks_of(tensors.values())))
    with checking(checks[ranks.index(jax.process_index()) :: len(ranks)]):
        slices = map_ahead(
            lambda name: _local_slices(tensors[name], shardings[name]), tensors, ahead=2, threads=2
        )
        arrays = {
            name: jax.make_array_from_callback(tensor.shape, shardings[name], own, tensor.dtype)
            for (name, tensor), own in zip(tensors.items(), slices, strict=True)
        }
    return target.build(arrays)


def _sharding(name: str, leaf: "Leaf", mesh: Any) -> Any:
    from jax import local_devices
    from jax.sharding import Mesh, NamedSharding, PartitionSpec, make_single_device_sharding

    own = getattr(leaf.value, "sharding", None)
    if isinstance(own, NamedSharding) and isinstance(own.mesh, Mesh):
        sharding = own
    elif not mesh.empty:
        spec = own.spec if isinstance(own, NamedSharding) else leaf.spec or PartitionSpec()
        sharding = NamedSharding(mesh, spec)
    elif isinstance(own, NamedSharding) and not own.mesh.empty:
        raise DataError(
            f"{name} is sharded on an abstract mesh. Give restore the real one as mesh."
        )
    else:
        is_placed = own is not None and not isinstance(own, NamedSharding)
        return own if is_placed else make_single_device_sharding(local_devices()[0])
    try:
        sharding.shard_shape(leaf.value.shape)
    except ValueError as error:
        raise DataError(f"{name} {leaf.value.shape} cannot be cut as {sharding}.") from error
    return sharding


def _local_slices(tensor: Lazy, sharding: Any) -> Callable[[Any], np.ndarray]:
    """Reads each of this host's slices once, however many devices hold it. Returns a look-up."""
    indices = {
        str(at): at for at in sharding.addressable_devices_indices_map(tensor.shape).values()
    }
    values = {text: in_c_order(tensor.read(index)) for text, index in indices.items()}
    return lambda index: values[str(index)]
