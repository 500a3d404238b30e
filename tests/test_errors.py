"""Errors name the real cause, and have the type that a program would catch."""

import errno
import gzip
import pickle
import sys
import zipfile

import fsspec
import ml_dtypes
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from jaxdata import DataError, checkpoints, tokens, weights
from tests.helpers import files_of_at_most, run_python, write_raw
from tests.optional import torch
from tests.tiny_tokenizer import tiny_tokenizer

STATE = {"w": np.arange(999, dtype=np.float32)}


def rezipped(path, compression=zipfile.ZIP_STORED, **changes):
    checkpoints.write(STATE, path)
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in entries.items():
            archive.writestr(name, changes.get(name.partition("/")[2], data))


SOUND_FILES = {
    "a.gguf": ("GGUF", lambda path: path.write_bytes(b"GGUF\3\0\0\0" + bytes(16))),
    "a.npy": ("a single NumPy array", lambda path: np.save(path, STATE["w"])),
    "a.pt.gz": ("gzip", lambda path: path.write_bytes(gzip.compress(b"PK"))),
    "a.pkl": ("a plain pickle", lambda path: path.write_bytes(pickle.dumps(STATE))),
    "big.pt": ("big-endian", lambda path: rezipped(path, byteorder=b"big")),
    "lzma.pt": ("LZMA", lambda path: rezipped(path, zipfile.ZIP_LZMA)),
    "conj.pt": ("conjugate", lambda path: torch.save({"w": torch.tensor([1j]).conj()}, path)),
    "lz4.alm": ("lz4", lambda path: path.write_bytes(b"\x04\x22\x4d\x18" + bytes(16))),
    "dates.alm": ("M8", lambda path: path.write_bytes(pickle.dumps([np.zeros(2, "M8[s]")]))),
}


@pytest.mark.parametrize("name", SOUND_FILES)
def test_a_sound_file_that_is_not_supported_is_not_called_damaged(tmp_path, name):
    feature, write = SOUND_FILES[name]
    write(tmp_path / name)
    with pytest.raises(DataError, match=f"{name} holds .*{feature}.*does not support") as error:
        (tokens.load if name.endswith(".alm") else checkpoints.read)(tmp_path / name)
    assert "damaged" not in str(error.value).replace(str(tmp_path), "")


def test_an_unsupported_array_beside_the_weights_does_not_matter(tmp_path):
    run = {"model": {"w": torch.ones(2)}, "losses": np.ones(2, ml_dtypes.bfloat16)}
    torch.save(run, tmp_path / "a.pt")
    assert list(checkpoints.read(tmp_path / "a.pt")) == ["w"]


def test_a_missing_extra_is_an_import_error(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match="needs transformers.*'hf' extra") as error:
        tokens.tokenize(["a"], tmp_path, "some/tokenizer")
    assert isinstance(error.value, DataError)
    assert pickle.loads(pickle.dumps(error.value)).name == "transformers"


def test_a_missing_client_is_an_import_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "ocifs", None)
    with pytest.raises(ImportError, match="oci://a/b.bin needs .*ocifs"):
        tokens.load("oci://a/b.bin")


WRITERS = {
    "a.safetensors": lambda path: checkpoints.write(STATE, path),
    "a.pt": lambda path: checkpoints.write(STATE, path),
    "orbax": lambda path: checkpoints.write(STATE, path),
    "a.json": lambda path: weights.fit([{"w": STATE["w"], "n": np.arange(999)}]).save(path),
    "corpus": lambda path: tokens.tokenize(["a cat"] * 2000, path, tiny_tokenizer()),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_failed_write_is_an_os_error_that_names_the_file(tmp_path, name):
    with pytest.raises(OSError, match="cannot be written") as full, files_of_at_most(2000):
        WRITERS[name](tmp_path / name)
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="is in the way") as blocked:
        WRITERS[name](tmp_path / "file" / name)
    copy = pickle.loads(pickle.dumps(full.value))
    assert (copy.errno, str(copy)) == (errno.EFBIG, str(full.value))
    for error in copy, blocked.value:
        assert isinstance(error, DataError)
        assert f"/{name}" in error.filename
        assert error.filename in str(error)
    assert not list(tmp_path.rglob("*.partial"))


def test_an_error_of_the_input_is_not_called_a_failed_write(tmp_path):
    def texts():
        yield from ["a cat"] * 50_000
        raise ConnectionResetError("The database went away.")

    with pytest.raises(ConnectionResetError):
        tokens.tokenize(texts(), tmp_path, tiny_tokenizer())


class Failing(MemoryFileSystem):
    """Like gcsfs and s3fs, it raises only once its own retries are used up."""

    protocol = "failing"
    calls = 0

    def info(self, *_, **__):
        Failing.calls += 1
        raise OSError(self.storage_options["message"])


@pytest.mark.parametrize(
    ("message", "expected"),
    [("Slow down", "cannot be read.*Slow down"), ("Forbidden: a/b", "is denied")],
)
def test_a_bucket_client_is_not_retried_again(message, expected):
    fsspec.register_implementation("failing", Failing, clobber=True)
    Failing.calls = 0
    with pytest.raises(DataError, match=expected):
        tokens.load("failing://a/b.bin", storage_options={"message": message})
    assert Failing.calls == 1


def test_a_token_files_prefix_is_not_taken_for_a_hub_id(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    write_raw(tmp_path / "data/train.bin", range(300, 400))
    assert "tokens     100" in command("inspect", "data/train")[1]


@pytest.mark.slow
def test_a_calibration_set_is_built_from_a_source_tree():
    code = """
import importlib.metadata as metadata
found = metadata.Distribution.from_name
def from_name(name):
    if name == "jaxdata":
        raise metadata.PackageNotFoundError(name)
    return found(name)
metadata.Distribution.from_name = from_name
import jaxdata
from tests.tiny_tokenizer import tiny_tokenizer
rows = jaxdata.calibration.build(["a cat"], tiny_tokenizer(), num_samples=1, length=2)
assert rows.recipe["versions"]["jaxdata"] == jaxdata.__version__
"""
    run_python(code)
