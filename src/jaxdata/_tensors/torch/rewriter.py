"""Copies a torch file with other weights in it, as a Lightning checkpoint needs."""

import pickle
from collections.abc import Mapping
from typing import BinaryIO

from jaxdata._files.file import File
from jaxdata._tensors.lazy import Lazy
from jaxdata._tensors.torch import pickle_graph, reader, writer
from jaxdata._util.parsing import Unsupported, parsing
from jaxdata.errors import DataError


def is_lightning(file: File) -> bool:
    saved = reader.load_torch(file, tolerant=True) if reader.recognizes(file) else None
    return isinstance(saved, dict) and {"pytorch-lightning_version", "state_dict"} <= saved.keys()


def replace_tensors(
    original: File, key: str, tensors: Mapping[str, Lazy], stream: BinaryIO
) -> None:
    """Writes `original` with `tensors` in place of the dict under its top-level `key`.

    An old tensor's bytes are copied only if something else in the file refers to them.
    """
    with parsing(original.path, reader.KIND), original.stream() as source:
        if original.head(2) != b"PK":
            fix = "Load it with torch, and save it again."
            raise Unsupported("a run in torch's legacy format, with weights to be replaced", fix)
        pickled = reader.unpickle_zip(source, original, tolerant=True)
        root = pickle_graph.parse(pickled.data)
        if key not in root.places:
            raise DataError(f"{original.path} has no {key!r} at its top level. Give another key.")
        root.steps[root.places[key]], new = writer.pickled_tensors(tensors, pickled.storages)
        steps = list(pickle_graph.walk(root))
        used = {_storage_key(each) for each in steps}
        kept = {name: old.chunks() for name, old in pickled.storages.items() if name in used}
        protocol = pickled.data[:2] if pickled.data.startswith(pickle.PROTO) else b""
        data = protocol + b"".join(each for each in steps if isinstance(each, bytes)) + pickle.STOP
        writer.write_archive(data, kept | new, stream)


def _storage_key(step: pickle_graph.PickledObject | bytes) -> str | None:
    """A storage is pickled as a reference to ("storage", type, key, device, size)."""
    if isinstance(step, bytes) or step.instruction != "BINPERSID":
        return None
    return next((each.argument for each in step.operands[0].operands[-3:]), None)
