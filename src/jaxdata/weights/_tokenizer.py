"""Turns a model's parameters into tokens, and back."""

import base64
import dataclasses
import functools
import json
import math
import os
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdata._files.access import DEFAULT_ACCESS, Access, access_with
from jaxdata._files.destinations import new_file
from jaxdata._files.paths import PathLike, as_path
from jaxdata._tensors.dtypes import DTYPES
from jaxdata._tensors.lazy import InMemory
from jaxdata._util.fingerprint import fingerprint
from jaxdata.checkpoints import Checkpoint
from jaxdata.errors import DataError, check_choice, whole_number
from jaxdata.weights import _arrays, _embeddings
from jaxdata.weights._grid import TensorStats, TokenGrid, granularity_named
from jaxdata.weights._host import encode_into
from jaxdata.weights._models import TensorFilter, check_alike, open_member
from jaxdata.weights._reader import Reader
from jaxdata.weights._trees import Structure, as_array, flatten, unflatten

FORMAT, VERSION = "jaxdata-weight-tokenizer", 1


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Tokenizer:
    """Turns a model's parameters into tokens, and back. `fit` and `load_tokenizer` return one.

    It is immutable, so it may be a static argument of `jax.jit`.

    Attributes:
        token_size: The number of values in a token.
        granularity: How values are cut into tokens: `"flat"`, `"layer"` or `"row"`.
        entries: The tokenized tensors in order, each with its shape and statistics.
        constants: The tensors that are not tokenized, with their values in the first model.
        names: The names of both kinds of tensor, in the model's order. `coordinates` refers to
            `tensor_names`, and not to these.
    """

    entries: tuple[TensorStats, ...]
    constants: Mapping[str, np.ndarray]
    names: tuple[str, ...]
    structure: Structure
    selection: TensorFilter
    token_size: int
    granularity: str
    fill_value: float
    variance_floor: float

    @functools.cached_property
    def grid(self) -> TokenGrid:
        return TokenGrid(self.entries, self.token_size, self.granularity)

    @property
    def num_tokens(self) -> int:
        """The number of tokens in one model."""
        return self.grid.num_tokens

    @property
    def mask(self) -> np.ndarray:
        """A bool array `[num_tokens, token_size]` that is true on weights and false on padding."""
        return self.grid.mask

    @property
    def coordinates(self) -> np.ndarray:
        """An int32 array `[num_tokens, 2]` that says where each token comes from.

        Each pair is its tensor's index in `tensor_names`, and its own number within that tensor.
        """
        return self.grid.coordinates

    @property
    def tensor_names(self) -> tuple[str, ...]:
        """The names of the tensors that have tokens, in order. Constants are not among them."""
        return tuple(entry.name for entry in self.entries)

    @property
    def padding(self) -> float:
        """The share of the tokens' values that is padding."""
        values = sum(entry.size for entry in self.entries)
        return 1 - values / (self.num_tokens * self.token_size)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the options, the statistics and the constants."""
        return fingerprint(json.dumps(self._content()))

    def position_embedding(self, width: int | None = None, kind: str = "2d") -> np.ndarray:
        """Computes a sinusoidal position embedding for each token of a model.

        Args:
            width: The size of each embedding. The default is half the token size.
            kind: `"2d"` embeds the token's `coordinates`, as `sincos_2d` does. `"1d"` embeds its
                number, as `sincos_1d` does. `"none"` gives zeros.

        Returns:
            A float32 NumPy array of shape `[num_tokens, width]`.
        """
        check_choice("kind", kind, ("2d", "1d", "none"))
        width = max(self.token_size // 4, 1) * 2 if width is None else width
        return _embeddings.on_host(self.coordinates, width, kind)

    def encode(self, params: Any) -> Any:
        """Turns a model's parameters into tokens. Tensors are matched by name, in any order.

        Args:
            params: A parameter tree, an NNX module, or a checkpoint or its path. A tree's arrays
                may have leading batch axes.

        Returns:
            A float32 array of shape `[..., num_tokens, token_size]`. It is a JAX array if the
            parameters are, and otherwise a NumPy array.
        """
        if isinstance(params, str | os.PathLike | Checkpoint):
            where = params.path if isinstance(params, Checkpoint) else as_path(params)
            reader = self.reader(params, where)
            encode_into(
                self, reader, 0, tokens := np.empty((self.num_tokens, self.token_size), np.float32)
            )
            return tokens
        leaves = {
            name: as_array(leaf, name, "The parameters")
            for name, leaf in flatten(params)[0].items()
            if self.selection.takes(name)
        }
        first = leaves.get(self.entries[0].name, np.empty(0))
        outer = first.shape[: max(first.ndim - len(self.entries[0].shape), 0)]
        check_alike("The parameters", leaves, self._shapes, outer)
        arrays = [leaves[entry.name] for entry in self.entries]
        if any(isinstance(array, jax.Array) for array in arrays):
            return _arrays.encode_on_device(self, outer, arrays)
        arrays = [
            np.broadcast_to(a, outer + e.shape) for a, e in zip(arrays, self.entries, strict=True)
        ]
        batch = np.empty((*outer, self.num_tokens, self.token_size), np.float32)
        for index in np.ndindex(outer):
            reader = Reader("The parameters", [InMemory(array[index]) for array in arrays])
            encode_into(self, reader, 0, batch[index])
        return batch

    def decode(self, tokens: Any, *, restore_dtypes: bool = False) -> Any:
        """Turns tokens back into a model's parameters.

        To put the parameters of torch files into a Flax model, use
        `checkpoints.restore(decoded, like)`. `nnx.update` knows none of torch's names, and silently
        leaves the model as it was.

        Args:
            tokens: A NumPy or JAX array of shape `[..., num_tokens, token_size]`.
            restore_dtypes: Whether to return the dtypes of the zoo's first model instead of
                float32.

        Returns:
            A flat dict by name if the tokenizer was fitted on files, or a tree with the same
            nesting if it was fitted on trees. Its arrays are of the same kind as `tokens`, and have
            the same leading axes.
        """
        on_device = isinstance(tokens, jax.Array)
        tokens = as_array(tokens, "tokens", "decode")
        if tokens.shape[-2:] != (self.num_tokens, self.token_size):
            raise DataError(
                f"The tokens have the shape {tokens.shape}, but the shape must end in "
                f"{(self.num_tokens, self.token_size)}. Join all the windows of one model, and "
                "cut them to num_tokens."
            )
        arrays = (
            _arrays.decode_on_device(self, tokens)
            if on_device
            else _arrays.decode(self, np, tokens)
        )
        leaves = {}
        for entry, array in zip(self.entries, arrays, strict=True):
            dtype = (
                jax.dtypes.canonicalize_dtype(DTYPES[entry.dtype])
                if on_device
                else DTYPES[entry.dtype]
            )
            leaves[entry.name] = array.astype(dtype) if restore_dtypes else array
        for name, value in self.constants.items():
            value = np.broadcast_to(value, (*tokens.shape[:-2], *value.shape))
            leaves[name] = _to_device(name, value) if on_device else value.copy()
        leaves = {name: leaves[name] for name in self.names}
        return leaves if self.structure is None else unflatten(self.structure, leaves)

    def reader(self, member: Any, where: str, access: Access = DEFAULT_ACCESS) -> Reader:
        model = open_member(member, self.selection, where, access)
        check_alike(where, model.tensors, self._shapes)
        return Reader(where, [model.tensors[entry.name] for entry in self.entries], model.origin)

    def save(
        self,
        path: PathLike,
        *,
        overwrite: bool = True,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        """Writes the tokenizer as one JSON file, which `load_tokenizer` opens without the zoo.

        Args:
            path: The file to write.
            overwrite: Whether to replace a file that is already there.
            storage_options: Options for fsspec, such as credentials, if the path is a URL.
        """
        content = {"format": FORMAT, "version": VERSION, **self._content()}
        access = access_with(storage_options)
        with new_file(as_path(path), overwrite=overwrite, access=access) as stream:
            stream.write(json.dumps(content | {"fingerprint": self.fingerprint}).encode() + b"\n")

    def _content(self) -> dict[str, Any]:
        return {
            "token_size": int(self.token_size),
            "granularity": self.granularity,
            "fill_value": repr(self.fill_value),  # JSON has no NaN.
            "variance_floor": self.variance_floor,
            "selection": dataclasses.asdict(self.selection),
            "names": self.names,
            "structure": self.structure,
            "entries": [dataclasses.asdict(entry) for entry in self.entries],
            "constants": {
                name: [value.dtype.name, value.shape, base64.b64encode(value.tobytes()).decode()]
                for name, value in self.constants.items()
            },
        }

    @functools.cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = {entry.name: entry.shape for entry in self.entries}
        return shapes | {name: value.shape for name, value in self.constants.items()}

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, tuple(getattr(self, field.name) for field in dataclasses.fields(self))

    def __repr__(self) -> str:
        return (
            f"Tokenizer({self.num_tokens:,} tokens of {self.token_size:,}, by {self.granularity})"
        )


def checked_options(**options: Any) -> dict[str, Any]:
    """Any of the four options that `fit` and `load_tokenizer` share, as plain values."""
    for name, value in options.items():
        if name == "token_size":
            options[name] = whole_number(name, value)
        elif name == "granularity":
            options[name] = granularity_named(value)
        else:
            try:
                options[name] = float(value)
            except (TypeError, ValueError):
                raise DataError(f"{name} must be a number, not {value!r}.") from None
    if not 0 <= (floor := options.get("variance_floor", 0)) < math.inf:
        raise DataError(f"variance_floor must be finite and at least 0, not {floor!r}.")
    return options


def _to_device(name: str, value: np.ndarray) -> jax.Array:
    narrow = value.astype(jax.dtypes.canonicalize_dtype(value.dtype))
    if value.dtype.kind in "iu" and (narrow != value).any():
        raise DataError(
            f"The constant {name!r} does not fit JAX's {narrow.dtype}. Decode NumPy tokens, turn "
            "on jax_enable_x64, or exclude it when fitting."
        )
    return jnp.asarray(narrow)
