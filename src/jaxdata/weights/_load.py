"""Opens a saved tokenizer, or the `structure.cache` of RPG."""

import base64
import dataclasses

import numpy as np

from jaxdata.errors import DataError
from jaxdata.storage import limits
from jaxdata.storage.files import File, find_file
from jaxdata.storage.paths import PathLike, as_path
from jaxdata.storage.pickles import parsing
from jaxdata.storage.tensor_pickles import load_pickle
from jaxdata.storage.torch_files import DTYPES
from jaxdata.weights._fit import make_entry
from jaxdata.weights._layout import Entry
from jaxdata.weights._models import Selection
from jaxdata.weights._tokenizer import FORMAT, VERSION, Tokenizer, checked_options
from jaxdata.weights._trees import unflatten


def is_tokenizer(path: PathLike) -> bool:
    """Whether `Tokenizer.save` wrote this file."""
    file = find_file(as_path(path))
    return file is not None and FORMAT.encode() in file.head(64)


def load_tokenizer(
    path: PathLike,
    *,
    token_size: int | None = None,
    granularity: str | int | None = None,
    fill_value: float | None = None,
    variance_floor: float | None = None,
) -> Tokenizer:
    """Opens a tokenizer. The options replace the saved ones; the statistics do not depend on them.

    RPG's `structure.cache` stores no `token_size` or `granularity`, so it needs both.
    """
    if (file := find_file(as_path(path))) is None:
        raise DataError(f"{path} does not exist. Give the file that Tokenizer.save wrote.")
    is_pickle = file.head(1) == b"\x80"
    if is_pickle and (token_size is None or granularity is None):
        raise DataError(
            f"{file.path} is RPG's, and does not say how it was cut. Give token_size and "
            "granularity (--token-size, --granularity); RPG mostly uses 8192 and 'layer'."
        )
    with parsing(file.path, "a weight tokenizer"):
        tokenizer = _from_rpg(file) if is_pickle else _from_json(file)
        _check(tokenizer)
    options = {
        "token_size": token_size,
        "granularity": granularity,
        "fill_value": fill_value,
        "variance_floor": variance_floor,
    }
    given = {name: value for name, value in options.items() if value is not None}
    tokenizer = dataclasses.replace(tokenizer, **checked_options(**given))
    try:
        _ = tokenizer.layout
    except DataError as error:
        raise DataError(f"{file.path}: {error}") from None
    return tokenizer


def _check(tokenizer: Tokenizer) -> None:
    """A checksum shows only that the file is as it was written, by whatever wrote it."""
    for entry in tokenizer.entries:
        scale = 1 if entry.variance_scale is None else entry.variance_scale
        is_finite = all(map(limits.is_finite_number, (entry.mean, entry.std, scale)))
        is_filled = all(limits.checked_shape(entry.shape))
        if not (is_finite and entry.std > 0 and is_filled and entry.dtype in DTYPES):
            raise ValueError(f"the statistics or the shape of {entry.name!r} are not valid")
    if not tokenizer.entries:
        raise ValueError("it has no tensors")
    selection, names = tokenizer.selection, tokenizer.names
    texts = *names, *selection.include, *selection.exclude, selection.key or ""
    held = [*(entry.name for entry in tokenizer.entries), *tokenizer.constants]
    if not all(type(text) is str for text in texts) or sorted(names) != sorted(held):
        raise ValueError("its names do not match its tensors")
    if tokenizer.structure is not None:
        unflatten(tokenizer.structure, dict.fromkeys(names))
    options = {
        name: getattr(tokenizer, name) for name in ("token_size", "granularity", "variance_floor")
    }
    try:
        if checked_options(**options) != options:
            raise ValueError("its options are not valid")
    except DataError as error:
        raise ValueError(str(error).removesuffix(".")) from None


def _from_json(file: File) -> Tokenizer:
    saved = limits.read_json(file)
    if saved["format"] != FORMAT:
        raise ValueError(f"its format is {saved['format']!r}")
    if saved["version"] != VERSION:
        raise DataError(f"{file.path} has format version {saved['version']!r}. Upgrade jaxdata.")
    selection = saved["selection"]
    tokenizer = Tokenizer(
        tuple(Entry(**entry | {"shape": tuple(entry["shape"])}) for entry in saved["entries"]),
        {
            name: np.frombuffer(base64.b64decode(data), DTYPES[dtype]).reshape(shape)
            for name, (dtype, shape, data) in saved["constants"].items()
        },
        tuple(saved["names"]),
        saved["structure"],
        Selection(tuple(selection["include"]), tuple(selection["exclude"]), selection["key"]),
        saved["token_size"],
        saved["granularity"],
        float(saved["fill_value"]),
        saved["variance_floor"],
    )
    if tokenizer.fingerprint != saved["fingerprint"]:
        raise ValueError("it does not match its checksum")
    return tokenizer


def _from_rpg(file: File) -> Tokenizer:
    structure = load_pickle(file)["structure"]
    entries, constants = [], {}
    for name, (shape, *values) in structure.items():
        if values[-1] is None:
            constants[name] = np.array(values[0].read())
            continue
        *scale, mean, std = (float(v if isinstance(v, float) else v.read()) for v in values)
        if not np.isfinite(std):
            raise ValueError(f"the statistics of {name!r} are not valid")
        entries.append(
            make_entry(name, tuple(shape), "float32", mean, std, scale[0] if scale else None)
        )
    return Tokenizer(
        tuple(entries), constants, tuple(structure), None, Selection(), 1, "layer", 0.0, 0.0
    )
