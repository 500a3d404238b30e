"""Small files that claim too much, which random damage does not make."""

import bz2
import gzip
import json
import lzma
import pickle
import re
import shutil
import struct
import zipfile
import zlib

import numpy as np
import pytest

import jaxdata
from jaxdata import DataError, calibration, checkpoints, models, tokens, weights
from jaxdata._tensors.torch.writer import _global, _int, _text, _tuple
from jaxdata._text.records.opening import open_records
from jaxdata._util import limits
from tests.helpers import DATA, Numbers, run_python
from tests.mutations import watched
from tests.optional import torch
from tests.sizes import shrink

DEEP = b")" + b"\x85" * 300_000
SHARED = b")" + b"2\x86" * 80  # Each tuple holds the one before it twice.


def refused(match, read, *arguments, **options):
    with watched(match), pytest.raises(DataError, match=match):
        read(*arguments, **options)


def write_pt(path, body, data=b"\0" * 8, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        archive.writestr("a/data.pkl", b"\x80\x02" + body + b".")
        archive.writestr("a/data/0", data)
    return path


def tensor(shape, strides, key=b"\x8c\x010"):
    storage = _tuple(_text("storage"), _global("torch.LongStorage"), key, _text("cpu"), _int(1))
    sizes = (_tuple(*map(_int, each)) for each in (shape, strides))
    return (
        _global("torch._utils._rebuild_tensor_v2") + _tuple(storage + b"Q", _int(0), *sizes) + b"R"
    )


@pytest.mark.slow
def test_keys_that_cannot_be_hashed_in_time(tmp_path):
    """In another process, since no signal interrupts a hash."""
    for number, key in enumerate((DEEP, SHARED)):
        bodies = [
            b"}" + key + b"Ns",
            b"}(" + key + b"Nu",
            b"(" + key + b"Nd",
            b"\x8f(" + key + b"\x90",
            b"(" + key + b"\x91",
            _global("builtins.set") + key + b"\x85\x85R",
            _global("collections.OrderedDict") + key + b"N\x86\x85\x85R",
            _global("a.Class") + b")R" + key + b"Ns",
            tensor([1], [1], key),
        ]
        for place, body in enumerate(bodies):
            write_pt(tmp_path / f"{number}-{place}.pt", body)
        magic = pickle.dumps(0x1950A86A20F9469CFC6C, 2)
        (tmp_path / f"{number}.pt").write_bytes(magic + b"N.N.N." + key + b"\x85.")
    code = """
import pathlib, signal, sys, pytest
from jaxdata import DataError, checkpoints
signal.alarm(60)
for path in pathlib.Path(sys.argv[1]).iterdir():
    with pytest.raises(DataError, match="damaged"):
        checkpoints.read(path)
"""
    run_python(code, tmp_path)


@pytest.mark.parametrize("code", [b"\x8b", b"T", b"B", b"X", b"\x8e", b"\x8d", b"\x96"])
def test_lengths_beyond_the_file(tmp_path, code):
    for name in ("a.alm", "a.pt"):
        (tmp_path / name).write_bytes(b"\x80\x02" + code + b"\xff\xff\xff\x7f\0\0\0\0.")
        refused("damaged", tokens.load, tmp_path / name)


@pytest.mark.parametrize(
    ("shape", "strides", "match"),
    [
        ([10**11], [0], "repeats 8 bytes"),
        ([0, 10**18], [1, 1], "claims more than"),
        ([1] * 99, [1] * 99, "axes"),
        ([1], [2**62], "strides"),
    ],
)
def test_tensors_that_claim_too_much(tmp_path, shape, strides, match):
    for read in (tokens.load, checkpoints.read):
        refused(match, read, write_pt(tmp_path / "a.pt", tensor(shape, strides)))


def test_examples_that_repeat_themselves(tmp_path):
    refused("repeats its", tokens.load, write_pt(tmp_path / "a.pt", tensor([10**8], [0])))
    lists = [1]
    for _ in range(60):
        lists = [lists, lists]
    for saved, match in [
        ([np.ones(20_000, "i8")] * 20_000, "repeats its"),
        ([{"input_ids": lists}], "not a list of numbers"),
        ([["a" * 50_000] * 50_000], "not a list of numbers"),
    ]:
        (tmp_path / "a.alm").write_bytes(pickle.dumps(saved))
        refused(match, tokens.load, tmp_path / "a.alm")


@pytest.mark.parametrize("compress", [zlib.compress, gzip.compress, bz2.compress, lzma.compress])
def test_compressed_pickles(tmp_path, monkeypatch, compress):
    shrink(monkeypatch, free_bytes=1 << 16, most_growth=100)
    (tmp_path / "a.alm").write_bytes(compress(bytes(1 << 22)))
    refused("unpacks to more", tokens.load, tmp_path / "a.alm")
    path = write_pt(tmp_path / "a.pt", b"N" * (1 << 20), compression=zipfile.ZIP_DEFLATED)
    refused("data.pkl unpacks to", checkpoints.read, path)


@pytest.mark.parametrize(
    ("name", "start", "repeated"),
    [
        ("txt", "", "a"),
        ("jsonl", '{"text": "', "a"),
        ("json", "[[", "1,\n"),
        ("csv", 'a\n"', "a\n"),
    ],
)
def test_a_record_with_no_end(tmp_path, monkeypatch, name, start, repeated):
    shrink(monkeypatch, longest_record=1 << 16)
    path = tmp_path / f"a.{name}.gz"
    path.write_bytes(gzip.compress(start.encode()) + gzip.compress(repeated.encode() * 10**6) * 200)
    refused("the record has more than 65,536", list, open_records(path).read())


def test_a_table_with_no_end_of_columns(tmp_path):
    (tmp_path / "a.csv").write_text("a," * (1 << 20))
    refused("columns", list, open_records(tmp_path / "a.csv").read())


def test_shared_containers_and_modules(tmp_path, monkeypatch):
    shrink(monkeypatch, free_repeats=1000)
    tree = {"w": np.ones(1)}
    for _ in range(50):
        tree = {"a": tree, "b": tree}
    refused("too often", checkpoints.read, write_pt(tmp_path / "a.pt", pickle.dumps(tree, 2)[:-1]))
    cyclic, shared = torch.nn.Module(), torch.nn.Linear(1, 1)
    cyclic.a = cyclic.b = cyclic
    for _ in range(30):
        shared = torch.nn.Sequential(shared, shared)
    for saved, match in (cyclic, "too deeply"), (shared, "too often"):
        torch.save(saved, tmp_path / "a.pt")
        refused(match, checkpoints.read, tmp_path / "a.pt")
    tied = torch.nn.ModuleList([torch.nn.Linear(1, 1)] * 99)
    torch.save(tied, tmp_path / "a.pt", _use_new_zipfile_serialization=False)
    assert list(checkpoints.read(tmp_path / "a.pt")) == list(tied.state_dict())


def edited(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return path


@pytest.mark.parametrize(
    ("shape", "chunks", "match"),
    [
        ([10**6, 10**6], [1, 1], "chunks"),
        ([500, 500], [1, 1], "499.499 is missing"),
        ([10**6, 10**6], [10**6, 10**6], "0.0 is cut"),
        ([2, 3], [-2, 3], "impossible shape"),
    ],
)
def test_a_zarray_that_claims_too_much(tmp_path, shape, chunks, match):
    folder = shutil.copytree(DATA / "checkpoint_v1", tmp_path / "a")
    edited(folder / "layer.weight/.zarray", shape=shape, chunks=chunks)
    refused(match, lambda: dict(checkpoints.read(folder)))


def test_a_manifest_of_endless_parts(tmp_path):
    folder = shutil.copytree(DATA / "corpus_v1", tmp_path / "a")
    edited(folder / "tokens.manifest.json", parts=10**12)
    refused("part 0 of", tokens.load, folder)


@pytest.mark.parametrize("change", [{"n_layer": 10**9}, {"n_embd": 10**30}, {"n_positions": -1}])
def test_a_config_that_claims_too_much(tmp_path, change):
    checkpoints.write({"w": np.ones(1)}, tmp_path / "model.safetensors")
    sizes = {"vocab_size": 8, "n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 8}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2"} | sizes | change))
    refused("config.json of .* must be", models.abstract, tmp_path)


def test_weight_tokenizers_that_claim_too_much(tmp_path, command):
    def saved(shape, token_size):
        fitted = weights.fit([{"w": np.ones(2, np.float32)}], granularity="row")
        entry = type(fitted.entries[0])("w", shape, "float32", 0.0, 1.0)
        changes = {"entries": (entry,), "token_size": token_size}
        fields = {name: getattr(fitted, name) for name in fitted.__dataclass_fields__}
        weights.Tokenizer(**fields | changes).save(tmp_path / "a.json")
        return tmp_path / "a.json"

    refused("claims more than", weights.load_tokenizer, saved((10**9, 10**9), 8))
    refused("Give a larger token_size", weights.load_tokenizer, saved((10**12,), 8))
    refused("token_size is", weights.load_tokenizer, saved((8,), 10**12))
    large = saved((999_999_999_989,), 1 << 28)  # A prime, so that only one row fits a token.
    refused("Give a larger token_size", weights.load_tokenizer, large)
    with watched("A model of a trillion values"):
        assert "125,000,000 tokens" in command("inspect", saved((125_000_000, 8000), 8000))[1]


@pytest.mark.parametrize(
    "shape", ["(99999999999,)", "(1000000000, 1000)", "(0, 99999999999999999999)"]
)
def test_npy_headers(tmp_path, command, shape):
    header = f"{{'descr': '<i4', 'fortran_order': False, 'shape': {shape}}}".encode()
    (path := tmp_path / "a.npy").write_bytes(
        b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header
    )
    refused("cut or damaged", tokens.load, path)
    with watched("decode"):
        error = command(
            "weights", "decode", DATA / "weight_tokenizer_v1.json", path, tmp_path / "b"
        )[2]
    assert re.search("a.npy is (cut, )?damaged", error)


@pytest.mark.parametrize("depth", [limits.DEEPEST_JSON + 1, 990, 100_000])
@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("tokens.manifest.json", lambda path: tokens.load(path.parent)),
        ("a.index.json", checkpoints.read),
        ("_METADATA", lambda path: checkpoints.read(path.parent)),
        ("a.json", weights.load_tokenizer),
        ("a.jsonl", lambda path: list(open_records(path).read())),
        ("a.jsonl", lambda path: list(open_records(path).pick(np.arange(1)))),
    ],
)
def test_nested_json(tmp_path, name, read, depth):
    (tmp_path / name).write_text('{"a":' + "[" * depth + "]" * depth + "}")
    refused("nested more than", read, tmp_path / name)


def test_numbers_from_recipes_and_states():
    for sizes in ({"length": 10**13}, {"num_samples": 10**8, "length": 1}):
        refused("holds at most", calibration.build, ["a"], "no tokenizer", **sizes)
    batches = iter(jaxdata.loader(Numbers(4), 2, seed=0, epochs=None))
    refused("damaged", batches.set_state, batches.get_state() | {"rows": 10**30})
