"""Writes the token files of other trainers, byte by byte as their own writers do."""

import gzip
import itertools
import json
import struct

import numpy as np


def write_litgpt(folder, documents, size=64, fill=999, dtype="<u2", code=8):
    stream = [id for document in documents for id in document]
    for number, start in enumerate(range(0, len(stream), size)):
        ids = np.array((stream[start : start + size] + [fill] * size)[:size], dtype)
        header = b"LITPKDS" + struct.pack("<QBQ", 1, code, size)
        (folder / f"train_{number:010}.bin").write_bytes(header + ids.tobytes())
    return folder


def write_litdata(folder, documents, form="no_header_tensor:16", dtype="<i4", **config):
    """The first documents go to the second worker, so the names do not give the order."""
    chunks, half = [], len(documents) // 2
    for name, own in {"chunk-1-0.bin": documents[:half], "chunk-0-0.bin": documents[half:]}.items():
        items = [np.array(each, dtype).tobytes() for each in own]
        offsets = itertools.accumulate(map(len, items), initial=4 * len(items) + 8)
        data = struct.pack(f"<{len(items) + 2}I", len(items), *offsets) + b"".join(items)
        (folder / name).write_bytes(data)
        sizes = {"chunk_bytes": len(data), "chunk_size": len(own), "dim": sum(map(len, own))}
        chunks.append({**sizes, "filename": name})
    config = {"compression": None, "data_format": [form], "item_loader": "TokensLoader", **config}
    (folder / "index.json").write_text(json.dumps({"chunks": chunks, "config": config}))
    return folder


def write_olmo(folder, documents, dtype="<u4", bounds=True):
    """Two parts, in which the odd ids count."""
    half = len(documents) // 2
    for number, own in enumerate([documents[:half], documents[half:]]):
        ids = np.concatenate(own).astype(dtype)
        ids.tofile(folder / f"token_ids_part_{number:04}.npy")
        (ids % 2 == 1).tofile(folder / f"labels_mask_part_{number:04}.npy")
        if bounds:
            ends = itertools.pairwise(itertools.accumulate(map(len, own), initial=0))
            text = "".join(f"{start},{end}\n" for start, end in ends)
            path = folder / f"token_ids_part_{number:04}.csv.gz"
            path.write_bytes(gzip.compress(text.encode(), mtime=0))
    return folder
