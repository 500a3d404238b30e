import os
import pickle
import zipfile

import numpy as np
import pytest

from jaxdata import DataError, tokens
from jaxdata._files.find import find_file
from jaxdata._tensors.dtypes import DTYPES
from jaxdata._tensors.pickles.joblib import load_joblib
from jaxdata._tensors.pickles.placeholders import LazyArray
from jaxdata._tensors.torch.reader import load_torch
from tests.optional import torch

joblib = pytest.importorskip("joblib")

ARRAYS = [np.arange(6, dtype=">i2").reshape(2, 3).T, np.zeros(0, "f2"), np.array([True])]


def save_torch(saved, path, form):
    protocol = 4 if form == "protocol 4" else 2
    torch.save(
        saved, path, pickle_protocol=protocol, _use_new_zipfile_serialization=form != "legacy"
    )
    if form == "deflated":
        with zipfile.ZipFile(path) as archive:
            entries = {name: archive.read(name) for name in archive.namelist()}
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in entries.items():
                archive.writestr(name, data)
    return find_file(str(path))


@pytest.mark.parametrize(
    "dump",
    [
        joblib.dump,
        *[lambda v, p, c=c: joblib.dump(v, p, compress=c) for c in ("zlib", "gzip", "bz2", "xz")],
        *[lambda v, p, n=n: p.write_bytes(pickle.dumps(v, n)) for n in (2, 4, 5)],
    ],
)
def test_arrays_however_they_were_dumped(tmp_path, dump):
    dump([*ARRAYS, np.float32(0.5)], tmp_path / "a")
    *arrays, scalar = load_joblib(find_file(str(tmp_path / "a")))
    assert scalar == 0.5
    for actual, expected in zip(arrays, ARRAYS, strict=True):
        actual = actual.array() if isinstance(actual, LazyArray) else actual
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("form", ["zip", "legacy", "deflated", "protocol 4"])
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_tensors_of_every_dtype_and_layout(tmp_path, form):
    base = torch.arange(1, 25).reshape(2, 3, 4)
    saved = {name: base.to(getattr(torch, name)) for name in DTYPES}
    saved |= {"view": base.permute(2, 0, 1)[1:, :, ::2], "empty": base[:0], "scalar": base[1, 1, 1]}
    saved |= {"parameter": torch.nn.Parameter(torch.ones(1).expand(3))}
    loaded = load_torch(save_torch(saved, tmp_path / "a.pt", form))
    assert list(loaded) == list(saved)
    for name, tensor in saved.items():
        array = loaded[name].read()
        assert loaded[name].array().tobytes() == array.tobytes()
        assert (f"torch.{array.dtype.name}", array.shape) == (str(tensor.dtype), tensor.shape)
        plain = tensor.detach().clone(memory_format=torch.contiguous_format)
        assert array.tobytes() == bytes(plain.untyped_storage())


@pytest.mark.parametrize("suffix", [".alm", ".pt"])
def test_nothing_in_a_file_runs(tmp_path, suffix):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    save, path = joblib.dump if suffix == ".alm" else torch.save, tmp_path / f"a{suffix}"
    save([MakesFolder()], path)
    with pytest.raises(DataError, match=rf"a\{suffix} holds a \w+.mkdir"):
        tokens.load(path)
    save([np.array([MakesFolder()])], path)
    with pytest.raises(DataError, match="holds a"):
        tokens.load(path)
    assert not (tmp_path / "ran").exists()


def test_a_flipped_bit_fails_the_checksum(tmp_path):
    save_torch([torch.full((9,), 0x5A5A), torch.arange(2)], tmp_path / "a.pt", "zip")
    (tmp_path / "a.pt").write_bytes((tmp_path / "a.pt").read_bytes().replace(b"ZZ\0\0", b"Z[\0\0"))
    with pytest.raises(DataError, match="checksum"):
        tokens.load(tmp_path / "a.pt")
