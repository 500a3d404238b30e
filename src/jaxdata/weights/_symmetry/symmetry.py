"""Permutes and aligns parameters."""

import functools
import json
import math
import numbers
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import msgspec
import numpy as np

from jaxdata._files.access import access_with
from jaxdata._files.destinations import new_file
from jaxdata._files.paths import PathLike, as_path
from jaxdata._loading.explicit_axes import across_shards
from jaxdata._loading.permutation import keys_for
from jaxdata._tensors.given import is_tensor
from jaxdata._util.fingerprint import fingerprint
from jaxdata._util.progress import Progress
from jaxdata.errors import DataError, whole_number
from jaxdata.weights._symmetry.moving import AxisMove, Units, moved, moves_of
from jaxdata.weights._symmetry.naming import is_flat, plans_by_name, plans_for, taken_apart
from jaxdata.weights._symmetry.printing import axes_of_groups, describe
from jaxdata.weights._symmetry.structure import Plans, SymmetryData, TensorPlan, restricted
from jaxdata.weights._symmetry.zoos import AlignedZoo, Movement, PermutedZoo
from jaxdata.weights._tokenizer import Tokenizer
from jaxdata.weights._trees import as_array
from jaxdata.weights._zoo import Zoo

FORMAT, VERSION = "jaxdata-symmetry", 1


class Symmetry:
    """The permutations of a model's hidden units that do not change what it computes.

    `symmetry` and `load_symmetry` return one. It prints as a table of its groups, which are the
    sets of units that may change places. It can be a static argument of a `jit` function.
    """

    def __init__(self, data: SymmetryData) -> None:
        self._data = data
        self._units = Units(data.groups)
        self._moves: dict[TensorPlan, list[AxisMove]] = {}

    @property
    def sizes(self) -> tuple[int, ...]:
        """The number of units in each group."""
        return tuple(group.size for group in self._data.groups)

    @property
    def axes(self) -> tuple[tuple[str, ...], ...]:
        """For each group, all the axes that it moves, as `tensor:axis` in Flax's names."""
        return axes_of_groups(self._data)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A string that is equal for two symmetries only if they move the same values."""
        return fingerprint(msgspec.json.encode(self._data))

    def permute(self, params: Any, key: Any, *, tokenizer: Tokenizer | None = None) -> Any:
        """Reorders a model's hidden units at random, without changing what it computes.

        Args:
            params: An NNX module, a tree of arrays, a dict with torch's names, a checkpoint or its
                path, or a zoo. With `tokenizer`, it is an array `[..., num_tokens, token_size]`.
            key: A JAX key, a seed, or a NumPy `Generator` such as a loader's transform gets. For a
                zoo it must be a seed.
            tokenizer: The tokenizer that made the tokens in `params`. Each model of the batch is
                permuted differently.

        Returns:
            The permuted model, in the form that it was given. A checkpoint or a path gives a dict.
            A zoo gives a zoo whose models a loader permutes anew in each epoch.
        """
        if isinstance(params, Zoo):
            seed = whole_number("The key for a zoo", key, 0)
            return PermutedZoo(params, self._movement(params._tokenizer), seed)
        if tokenizer is not None:
            return self._permute_tokens(params, key, tokenizer)
        arrays, build = taken_apart(params)
        plans = plans_for(self._data, _shapes(arrays), is_flat(params), "The parameters")
        return build(arrays | self._apply(plans, arrays, self._random_shifts(key, 1)[0]))

    def align(
        self,
        params: Any,
        reference: Any,
        *,
        by: Any = None,
        groups: str | None = None,
        seed: int = 0,
        progress: Progress | None = None,
    ) -> Any:
        """Reorders a model's hidden units so that its weights are as near as can be to another's.

        This is the weight matching of Git Re-Basin (Ainsworth et al., 2023). It runs on the host,
        outside `jit`, and finds a local optimum.

        Args:
            params: The model to align, in any form that `permute` takes except tokens. All the
                models of a zoo are aligned before this returns.
            reference: The model to align to, with the same names. For a zoo, it may also be the
                `checkpoint_id` of one of its models.
            by: Another model, whose alignment is found and then applied to `params`. Use it to move
                earlier epochs, averaged weights or Adam's moments as the final model is moved.
            groups: For a zoo, `"run"` or the name of a column. Checkpoints with the same value all
                get the permutation that aligns the last of them.
            seed: The seed for the order in which the groups of units are matched.
            progress: For a zoo, a function that is called with the models done and the total.

        Returns:
            The aligned model or zoo, in the same form as from `permute`.
        """
        seed = whole_number("seed", seed, 0)
        if by is not None and isinstance(params, Zoo):
            raise DataError("by is for one model. To move a zoo's checkpoints alike, give groups.")
        if groups is not None and not isinstance(params, Zoo):
            raise DataError("groups is for a zoo. To move one model as another is moved, give by.")
        if isinstance(params, Zoo):
            tokenizer = params._tokenizer
            match = functools.partial(self._matching_shifts, self._plans_of_tokens(tokenizer), seed)
            movement = self._movement(tokenizer)
            return AlignedZoo(params, movement, reference, groups, match, seed, progress)
        (arrays, build), (others, _) = taken_apart(params), taken_apart(reference)
        leader, flat = arrays if by is None else taken_apart(by)[0], is_flat(params)
        plans = plans_for(self._data, _shapes(leader), flat, "The parameters")
        own = plans_for(self._data, _shapes(arrays), flat, "The parameters", trained_only=True)
        theirs = plans_for(self._data, _shapes(others), flat, "The reference")
        if theirs != plans or not own.items() <= plans.items():
            raise DataError(
                "The models name their tensors differently. Give them all with Flax's names, or "
                "all with torch's."
            )
        shifts = self._matching_shifts(plans, seed, leader, others, "The parameters")
        return build(arrays | self._apply(own, arrays, shifts))

    def only(self, params: Any) -> "Symmetry":
        """Returns the symmetry without the groups that would move tensors outside `params`.

        Args:
            params: Some of the model's parameters, or a tokenizer that covers only some.
        """
        if isinstance(params, Tokenizer):
            names, flat = _form_of(params)
        else:
            names, flat = _shapes(taken_apart(params)[0]), is_flat(params)
        plans = plans_by_name(self._data, names, flat)
        regions = (region for name in plans.keys() - names for region in plans[name].regions)
        data = restricted(self._data, {group for region in regions for group in region.groups})
        if not data.groups:
            raise DataError(
                "No units can change places within these tensors alone. Include the layers on "
                "both sides of the units, such as both matrices of an MLP."
            )
        return Symmetry(data)

    def save(
        self,
        path: PathLike,
        *,
        overwrite: bool = True,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        """Writes the symmetry as one JSON file, which `load_symmetry` opens without the model.

        Args:
            path: The file to write.
            overwrite: Whether to replace a file that is already there.
            storage_options: Options for fsspec, if the path is a URL.
        """
        content = {"format": FORMAT, "version": VERSION, "fingerprint": self.fingerprint}
        content |= msgspec.to_builtins(self._data)
        access = access_with(storage_options)
        with new_file(as_path(path), overwrite=overwrite, access=access) as stream:
            stream.write(json.dumps(content).encode() + b"\n")

    def _plans_of_tokens(self, tokenizer: Tokenizer) -> Plans:
        return plans_for(self._data, *_form_of(tokenizer), "The tokenizer")

    def _movement(self, tokenizer: Tokenizer) -> Movement:
        plans, entries = self._plans_of_tokens(tokenizer), enumerate(tokenizer.entries)
        moves = {at: self._moves_of(plans[x.name]) for at, x in entries if x.name in plans}
        return Movement(self.fingerprint, self._units, moves)

    def _random_shifts(self, key: Any, count: int) -> Any:
        """Returns a random permutation for each of `count` models."""
        shape = count, self._units.count
        if isinstance(key, np.random.Generator):
            return self._units.shifts(np, key.random(shape))
        if isinstance(key, numbers.Integral):
            ranks = keys_for("units", whole_number("key", key, 0), np.arange(math.prod(shape)))
            return self._units.shifts(np, ranks.reshape(shape))
        if not isinstance(key, jax.Array):
            raise DataError(f"key must be a JAX key, a seed or a NumPy Generator, not {key!r:.60}.")
        return _shifts_on_device(self._units, key, shape)

    def _matching_shifts(
        self,
        plans: Plans,
        seed: int,
        model: Mapping[str, Any],
        reference: Mapping[str, Any],
        where: str,
    ) -> np.ndarray:
        from jaxdata.weights._symmetry.matching import matching_shifts  # SciPy is slow to import.

        def on_host(arrays: Mapping[str, Any], name: str, where: str) -> np.ndarray:
            if isinstance(arrays[name], jax.core.Tracer):
                raise DataError("align runs on the host. Call it outside jit and vmap.")
            array = np.asarray(as_array(arrays[name], name, where), np.float32)
            if not np.isfinite(array).all():
                raise DataError(f"{where}: {name!r} holds NaN or infinity. Leave that model out.")
            return array

        ours = {name: on_host(model, name, where) for name in plans}
        theirs = {name: on_host(reference, name, "The reference") for name in plans}
        return matching_shifts(self._units, plans, ours, theirs, seed)

    def _moves_of(self, plan: TensorPlan) -> list[AxisMove]:
        if plan not in self._moves:
            self._moves[plan] = moves_of(plan, self._units)
        return self._moves[plan]

    def _apply(self, plans: Plans, arrays: Mapping[str, Any], shifts: Any) -> dict[str, Any]:
        """Each array stays of its kind, unless the shifts are traced."""
        is_traced = isinstance(shifts, jax.core.Tracer)
        on_device = [name for name in plans if is_traced or isinstance(arrays[name], jax.Array)]
        result = {}
        if on_device:
            own = tuple(plans[name] for name in on_device)
            new = _apply_on_device(self, own, [arrays[name] for name in on_device], shifts)
            result = dict(
                zip(on_device, map(_placed_like, new, map(arrays.get, on_device)), strict=True)
            )
        for name in plans.keys() - result.keys():
            array, moves = arrays[name], self._moves_of(plans[name])
            if is_tensor(array):
                places = np.arange(array.numel()).reshape(plans[name].shape)
                result[name] = array.detach().reshape(-1)[
                    moved(np, places, moves, np.asarray(shifts))
                ]
            else:
                result[name] = moved(np, array, moves, np.asarray(shifts))
        return result

    def _permute_tokens(self, tokens: Any, key: Any, tokenizer: Tokenizer) -> Any:
        tokens = as_array(tokens, "tokens", "permute")
        if tokens.shape[-2:] != (shape := (tokenizer.num_tokens, tokenizer.token_size)):
            raise DataError(
                f"The tokens have the shape {tokens.shape}, and a whole model's is {shape}. For "
                "windows, permute the zoo: symmetry.permute(zoo, seed)."
            )
        shifts = self._random_shifts(key, math.prod(tokens.shape[:-2]))
        if isinstance(tokens, jax.Array) or isinstance(shifts, jax.core.Tracer):
            return _placed_like(_tokens_on_device(self, tokenizer, tokens, shifts), tokens)
        both = zip(tokens.reshape(-1, *shape), np.asarray(shifts), strict=True)
        models = [self._moved_tokens(np, tokenizer, *each) for each in both]
        return np.array(models, tokens.dtype).reshape(tokens.shape)

    def _moved_tokens(self, xp: Any, tokenizer: Tokenizer, tokens: Any, shifts: Any) -> Any:
        """A tensor's values are all scaled alike, so they move as they are. Padding stays."""
        plans, grid, flat = self._plans_of_tokens(tokenizer), tokenizer.grid, tokens.reshape(-1)
        pieces = []
        for entry, start, stop, fill in zip(
            tokenizer.entries, grid.starts, grid.stops, grid.fills, strict=True
        ):
            is_whole = fill == grid.token_size
            room = flat[start:stop].reshape(-1, stop - start if is_whole else grid.token_size)
            if entry.name in plans:
                values, padding = xp.split(room, [entry.size if is_whole else fill], 1)
                moves = self._moves_of(plans[entry.name])
                values = moved(xp, values.reshape(entry.shape), moves, shifts).reshape(values.shape)
                room = xp.concatenate([values, padding], 1)
            pieces.append(room.reshape(-1))
        return xp.concatenate(pieces).reshape(tokens.shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return Symmetry, (self._data,)

    def __repr__(self) -> str:
        return describe(self._data)


def _shapes(arrays: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(each.shape) for name, each in arrays.items()}


def _form_of(tokenizer: Tokenizer) -> tuple[dict[str, tuple[int, ...]], bool]:
    tree = tokenizer.structure
    flat = tree is None or all(isinstance(below, str) for _, below in tree[1])
    return {each.name: each.shape for each in tokenizer.entries}, flat


def _placed_like(new: jax.Array, old: Any) -> jax.Array:
    is_placed = isinstance(old, jax.Array) and not isinstance(new, jax.core.Tracer)
    return jax.device_put(new, old.sharding) if is_placed and old.committed else new


@functools.partial(jax.jit, static_argnums=(0, 2))
def _shifts_on_device(units: Units, key: jax.Array, shape: tuple[int, int]) -> jax.Array:
    return units.shifts(jnp, jax.random.bits(key, shape, jnp.uint32))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _apply_on_device(
    symmetry: Symmetry, plans: tuple[TensorPlan, ...], arrays: list[jax.Array], shifts: jax.Array
) -> list[jax.Array]:
    def move(plan: TensorPlan, array: jax.Array, shifts: jax.Array) -> jax.Array:
        return moved(jnp, array, symmetry._moves_of(plan), shifts)

    return [
        across_shards(functools.partial(move, plan), lambda *axes: axes, array, shifts)
        for plan, array in zip(plans, arrays, strict=True)
    ]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _tokens_on_device(
    symmetry: Symmetry, tokenizer: Tokenizer, tokens: jax.Array, shifts: jax.Array
) -> jax.Array:
    def move(tokens: jax.Array, shifts: jax.Array) -> jax.Array:
        one = functools.partial(symmetry._moved_tokens, jnp, tokenizer)
        return jax.vmap(one)(tokens.reshape(-1, *tokens.shape[-2:]), shifts).reshape(tokens.shape)

    return across_shards(move, lambda *axes: axes, tokens, shifts)
