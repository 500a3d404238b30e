"""Writers of token files that share no code with the readers, and assertions for any source."""

import contextlib
import json
import operator
import os
import pickle
import resource
import struct
import subprocess
import sys
from itertools import islice
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh

import jaxdata

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
JAXDATA = [sys.executable, "-m", "jaxdata"]
CPU_ONLY = {**os.environ, "JAX_PLATFORMS": "cpu"}


def make_mesh(shape, axis_type=AxisType.Auto):
    devices = np.array(jax.devices()[: np.prod(shape)]).reshape(shape)
    return Mesh(devices, ("data", "model"), axis_types=(axis_type,) * 2)


def run_python(code, *arguments, **environment):
    environment = CPU_ONLY | environment
    command = [sys.executable, "-c", code, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)
    assert result.returncode == 0, result.stderr
    return result


def random_documents(seed, count=20, longest=30, eos_id=999):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(0, longest, count)
    return [[*rng.integers(20, 900, length).tolist(), eos_id] for length in lengths]


def documents_of(corpus):
    return [document["input_ids"].tolist() for document in corpus]


def write_raw(path, values, dtype="<u2"):
    np.asarray(values, dtype).tofile(path)
    return path


def write_llmc(path, values):
    header = struct.pack("<256i", 20240520, 1, len(values), *[0] * 253)
    path.write_bytes(header + np.asarray(values, "<u2").tobytes())
    return path


def write_megatron(prefix, sequences, dtype="<u2", code=8, firsts=None, fairseq=False, modes=False):
    lengths = np.array([len(sequence) for sequence in sequences], "<i4")
    offsets = (np.cumsum(lengths) - lengths) * np.dtype(dtype).itemsize
    firsts = np.array(range(len(sequences) + 1) if firsts is None else firsts, "<i8")
    index = b"MMIDIDX\0\0" + struct.pack("<QBQ", 1, code, len(sequences))
    index += b"" if fairseq else struct.pack("<Q", len(firsts))
    index += lengths.tobytes() + offsets.astype("<i8").tobytes()
    index += b"" if fairseq else firsts.tobytes()
    Path(f"{prefix}.idx").write_bytes(index + bytes(len(sequences) if modes else 0))
    return write_raw(Path(f"{prefix}.bin"), [id for each in sequences for id in each], dtype)


def assert_same(actual, expected):
    """Dicts of arrays, or lists of them."""
    if isinstance(expected, list):
        assert len(actual) == len(expected)
        for one, other in zip(actual, expected, strict=True):
            assert_same(one, other)
        return
    assert actual.keys() == expected.keys()
    for key in expected:
        if isinstance(expected[key], dict):
            assert_same(actual[key], expected[key])
        else:
            np.testing.assert_array_equal(actual[key], expected[key], err_msg=key)


def every_row(source):
    return source.read(np.arange(len(source)))


def assert_good_source(source, seed=0):
    """What every source owes the loader: the protocol, pickling, and exact resume."""
    size = len(source)
    assert isinstance(source, jaxdata.Source)
    indices = [size - 1, 0, size // 2, 0]
    stacked = source.read(indices)
    for place, index in enumerate(indices):
        assert_same(source[index], jax.tree.map(operator.itemgetter(place), stacked))
    assert all(isinstance(value, np.ndarray) for value in jax.tree.leaves(source[0]))
    assert_same(source.read([]), jax.tree.map(lambda value: value[:0], stacked))
    with pytest.raises(IndexError):
        source[size]
    if source.blank is not None:
        assert {key: (value.shape, value.dtype) for key, value in source.blank.items()} == {
            key: (value.shape[1:], value.dtype) for key, value in stacked.items()
        }

    copy = pickle.loads(pickle.dumps(source))
    assert copy.fingerprint == source.fingerprint
    epochs = 1 if source.is_shuffled else None
    batches = iter(jaxdata.loader(source, 3, seed=seed, epochs=epochs))
    next(batches)
    resumed = iter(jaxdata.loader(copy, 3, seed=seed, epochs=epochs))
    resumed.set_state(json.loads(json.dumps(batches.get_state())))
    assert_same(list(islice(resumed, 4)), list(islice(batches, 4)))


class Numbers:
    """A foreign source whose rows are their own indices. It records what is read."""

    fingerprint = "numbers"

    def __init__(self, size, width=4):
        self.size, self.width, self.reads = size, width, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return {key: value[0] for key, value in self.read([index]).items()}

    def read(self, indices):
        indices = np.asarray(indices, np.int64)
        self.reads.append(indices)
        return {"index": indices, "wide": indices[:, None] * 100 + np.arange(self.width)[None]}


def from_hub(load, name, **options):
    """For tests marked `hub`: `load(name)`, or a skip if the model cannot be downloaded."""
    try:
        return load(name, **options)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {str(error).splitlines()[0]}")


class BytesRead:
    """Counts what the process reads with system calls in a `with` block. Skips except on Linux."""

    def __enter__(self):
        if not os.path.exists("/proc/self/io"):
            pytest.skip("Only Linux counts the bytes that a process reads.")
        text = Path("/proc/self/io").read_text()
        self._before = int(text.split()[1]) + len(text)
        return self

    def __exit__(self, *_):
        self.count = int(Path("/proc/self/io").read_text().split()[1]) - self._before


@contextlib.contextmanager
def files_of_at_most(size):
    """Makes the system refuse longer writes, as it would on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
