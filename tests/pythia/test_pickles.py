import os
import pickle
import tracemalloc

import jax
import numpy as np
import pytest

from jaxdata import DataError, pythia
from tests.mutations import assert_only_data_errors

torch = pytest.importorskip("torch")


def read(root, content):
    (folder := root / "models/a/checkpoint_0").mkdir(parents=True, exist_ok=True)
    (folder / "checkpoint_weights.pickle").write_bytes(content)
    return {
        str(each["layer_name"]): each["data"] for each in pythia.metrics("weights", "a", root=root)
    }


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("rows", [2, 700])
def test_tensors_and_arrays_as_they_were_dumped(tmp_path, protocol, rows):
    base = torch.arange(rows * 30, dtype=torch.float32).reshape(rows, 5, 6)
    saved = {"whole": base, "last token": base[:, -1], "transposed": base[0].T, "same": base}
    saved |= {"half": base.bfloat16(), "parameter": torch.nn.Parameter(base), "scalar": base.sum()}
    saved |= {"array": base.numpy(), "fortran": base.numpy().T, "big": base.numpy().astype(">f8")}
    loaded = read(tmp_path, pickle.dumps(saved, protocol))
    assert list(loaded) == list(saved)
    for name, value in saved.items():
        assert loaded[name].dtype.itemsize == value.dtype.itemsize
        assert loaded[name].astype(float).tolist() == value.tolist()


@pytest.mark.parametrize("protocol", [2, 4])
def test_what_was_read_is_not_kept(tmp_path, protocol):
    saved = {f"{i}": wrap(np.ones(1 << 17)) for i, wrap in enumerate([np.copy, torch.tensor] * 4)}
    read(tmp_path, pickle.dumps(saved, protocol))
    source = pythia.metrics("weights", "a", root=tmp_path)
    tracemalloc.start()
    try:
        assert sum(record["data"].nbytes for record in source) == 8 << 20
        assert tracemalloc.get_traced_memory()[0] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_jax_arrays_and_flaxs_nested_dicts(tmp_path, protocol):
    kernel = jax.device_put(np.arange(600, dtype=np.float32).reshape(30, 20) % 200)
    half = np.asarray(kernel).astype(jax.numpy.bfloat16)
    saved = {"layers": {0: {"kernel": kernel, "half": jax.device_put(half)}}, "numpy": half}
    loaded = read(tmp_path, pickle.dumps(saved, protocol))
    assert {name: each.dtype.name for name, each in loaded.items()} == {
        "layers.0.kernel": "float32",
        "layers.0.half": "bfloat16",
        "numpy": "bfloat16",
    }
    assert all(each.tolist() == kernel.tolist() for each in loaded.values())
    saved["again"] = saved
    with pytest.raises(DataError, match="'again' is not a named tensor"):
        read(tmp_path, pickle.dumps(saved, protocol))


def test_cuda_tags(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda _: "cuda:0")
    content = pickle.dumps({"a": torch.ones(3)})
    assert b"cuda:0" in content
    assert read(tmp_path, content)["a"].tolist() == [1, 1, 1]


class Calls:
    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


def test_nothing_runs_in_the_pickle_or_in_a_storage_within_it(tmp_path):
    foreign = Calls(os.mkdir, str(tmp_path / "ran"))
    storage = Calls(torch.storage._load_from_bytes, pickle.dumps(foreign, 2))
    nested = Calls(torch._utils._rebuild_tensor_v2, storage, 0, (1,), (1,), False, {})
    for value in foreign, storage, nested, np.array([foreign]):
        with pytest.raises(DataError, match=r"weights.pickle holds a \w+.mkdir"):
            read(tmp_path, pickle.dumps({"a": value}))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (pickle.dumps({"a": torch.ones(9999)})[:-999], "is cut, damaged .* ends too soon"),
        (b"", "is cut"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "is a Git LFS pointer"),
        (pickle.dumps([np.ones(2)]), "holds no dict of tensors"),
        (pickle.dumps({"a": 1}), "'a' is not a named tensor"),
    ],
    ids=["cut", "empty", "pointer", "list", "number"],
)
def test_bad_files_are_named(tmp_path, content, message):
    with pytest.raises(DataError, match=f"checkpoint_weights.pickle.* {message}"):
        read(tmp_path, content)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_mutations(tmp_path, protocol):
    saved = {"a": torch.ones(3, 2).T, "b": np.ones((8, 9), np.float32), "c": torch.zeros(300)}
    saved["d"] = {"e": jax.device_put(np.ones(2, jax.numpy.bfloat16))}
    assert_only_data_errors(pickle.dumps(saved, protocol), lambda content: read(tmp_path, content))
