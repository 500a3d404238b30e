import json
import shutil

import numpy as np
import pytest

from jaxdata import DataError, DataWarning, tokens
from tests.helpers import (
    DATA,
    documents_of,
    every_row,
    random_documents,
    write_megatron,
    write_raw,
)

EXPECTED = json.loads((DATA / "tokens/expected.json").read_text())
DOCUMENTS = random_documents(0, 6)
STREAM = np.concatenate(DOCUMENTS)
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


@pytest.fixture
def copies(tmp_path):
    return shutil.copytree(DATA / "tokens", tmp_path / "tokens")


@pytest.mark.parametrize("size", ["small", "large"])
@pytest.mark.parametrize(
    "name", ["raw.bin", "llmc.bin", "megatron.bin", "megatron.idx", "megatron", "ds"]
)
def test_files_from_the_original_writers(size, name):
    documents, eos_id = EXPECTED[size]["documents"], EXPECTED[size]["eos_id"]
    options = {"eos_id": eos_id} if name in ("raw.bin", "llmc.bin") else {}
    if (size, name) == ("large", "raw.bin"):
        options["dtype"] = "uint32"
    if name == "llmc.bin":
        documents = [[eos_id, *document[:-1]] for document in documents]
    corpus = tokens.load(DATA / f"tokens/{size}.{name}", **options)
    assert documents_of(corpus) == documents
    assert (len(corpus), corpus.num_tokens) == (12, sum(map(len, documents)))


@pytest.mark.parametrize(
    "options",
    [
        {"fairseq": True},
        {"modes": True},
        {"firsts": [0]},
        {"dtype": "<i2", "code": 3},
        {"dtype": "<i8", "code": 5},
        {"dtype": "<u4", "code": 9},
        {"dtype": "<u8", "code": 10},
    ],
)
def test_megatron_variants(tmp_path, options):
    sequences = [*DOCUMENTS[:3], [], *DOCUMENTS[3:]]
    assert (
        documents_of(tokens.load(write_megatron(tmp_path / "a", sequences, **options))) == sequences
    )


@pytest.mark.parametrize("dtype", ["<u2", ">u2", "<i4", "<i8"])
def test_npy_streams_and_rows(tmp_path, dtype):
    np.save(tmp_path / "a.npy", STREAM.astype(dtype))
    assert documents_of(tokens.load(tmp_path / "a.npy", eos_id=999)) == DOCUMENTS
    rows = STREAM[:12].reshape(3, 4)
    np.save(tmp_path / "b.npy", rows.astype(dtype))
    corpus = tokens.load(tmp_path / "b.npy")
    assert documents_of(corpus) == rows.tolist()
    assert tokens.blocks(corpus, 3, stride=4)[1]["target_ids"].tolist() == rows[1, 1:].tolist()


def test_npy_with_no_header(tmp_path):
    path = write_raw(tmp_path / "olmo.npy", STREAM, "<u4")
    assert documents_of(tokens.load(path, dtype=np.uint32, eos_id=999)) == DOCUMENTS


def test_high_ids_stay_themselves(tmp_path):
    path = write_raw(tmp_path / "a.bin", [32768, 50256, 65436])
    assert documents_of(tokens.load(path)) == [[32768, 50256, 65436]]


def test_a_tiny_vocabulary_is_not_taken_for_uint32(tmp_path):
    values = np.random.default_rng(0).integers(4, size=500).tolist()
    assert documents_of(tokens.load(write_raw(tmp_path / "dna.bin", values))) == [values]


@pytest.mark.parametrize("metadata", [None, "gpt2\n247", "\ufeffgpt2|4\r\n247\r\n"])
def test_datatrove_with_other_metadata(copies, metadata):
    (copies / "large.ds.metadata").unlink()
    if metadata:
        (copies / "large.ds.metadata").write_text(metadata, "utf-8")
    assert documents_of(tokens.load(copies / "large.ds")) == EXPECTED["large"]["documents"]


def test_a_datatrove_loss_mask_hides_targets(copies):
    mask = np.arange(222) % 3 > 0
    mask.tofile(copies / "small.ds.loss")
    stream = np.concatenate(EXPECTED["small"]["documents"])
    corpus = tokens.load([copies / "small.ds", copies / "small.raw.bin"])
    targets = every_row(tokens.blocks(corpus, 10, tail="pad"))["target_ids"].ravel()
    assert targets[:443].tolist() == [*np.where(mask, stream, -100)[1:], *stream]


@pytest.mark.parametrize(
    ("name", "keep", "message"),
    [
        ("small.raw.bin", 101, "not a whole number of uint16"),
        ("small.raw.bin", 0, "is empty"),
        ("small.llmc.bin", 1400, "promises 222 tokens"),
        ("small.llmc.bin", 100, "into its llm.c header"),
        ("small.megatron.bin", 400, "describes 444 bytes, and the data has 400"),
        ("small.megatron.idx", 200, "promises 282 bytes"),
        ("small.megatron.idx", 12, "into its header"),
        ("small.ds", 400, "describes 222 tokens"),
        ("small.ds.index", 88, "does not match"),
        ("small.ds.index", 90, "cut or damaged"),
    ],
)
def test_cut_files(copies, name, keep, message):
    (copies / name).write_bytes((copies / name).read_bytes()[:keep])
    with pytest.raises(DataError, match=message) as error:
        tokens.load(copies / name)
    assert name in str(error.value)


@pytest.mark.parametrize(
    "name", ["small.raw.bin", "small.megatron.bin", "small.megatron.idx", "small.ds.index"]
)
def test_git_lfs_pointers(copies, name):
    (copies / name).write_text(LFS_POINTER)
    with pytest.raises(DataError, match=f"{name} is a Git LFS pointer.*git lfs pull"):
        tokens.load(copies / name, dtype="uint16")


def test_an_index_that_is_wrong_in_the_middle(tmp_path):
    path = write_megatron(tmp_path / "a", DOCUMENTS, firsts=[0, 4, 2, 6])
    with pytest.raises(DataError, match="a.idx does not match .*not in order"):
        tokens.load(path)[0]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("large.raw.bin", {}, "large.raw.bin looks like uint32"),
        ("small.raw.bin", {"dtype": "uint32"}, "small.raw.bin holds .* not a token id"),
        ("small.raw.bin", {"dtype": "int16"}, "small.raw.bin holds -"),
        ("small.raw.bin", {"dtype": "float32"}, "integer type"),
        ("small.raw.bin", {"eos_id": 128255}, "cannot occur"),
        ("large.llmc.bin", {"dtype": "uint16"}, "stored as uint32"),
        ("large.megatron", {"dtype": "uint16"}, "stored as int32"),
        ("large.ds", {"dtype": "uint16"}, "stored as uint32"),
        ("expected.json", {}, "not a token file"),
    ],
)
def test_wrong_dtypes(name, options, message):
    with pytest.raises(DataError, match=message):
        tokens.load(DATA / "tokens" / name, **options)


def test_int64_is_recognised_and_a_given_dtype_is_trusted(tmp_path):
    with pytest.raises(DataError, match="looks like int64"):
        tokens.load(write_raw(tmp_path / "a.bin", STREAM, "<i8"))
    with pytest.raises(DataError, match="looks like uint32"):
        tokens.load(write_raw(tmp_path / "a.bin", [*STREAM, -100, -100], "<i4"))
    assert tokens.load(DATA / "tokens/large.raw.bin", dtype="uint16").num_tokens == 494


def test_uint16_read_as_uint32_is_suspect(tmp_path):
    with pytest.warns(DataWarning, match="Check the dtype"):
        tokens.load(write_raw(tmp_path / "a.bin", [30_000] * 8), dtype="uint32")


def test_a_bad_id_between_the_samples_is_caught_when_read(tmp_path):
    values = np.full(50_000, 7)
    values[5000] = 2**32 - 100
    rows = tokens.blocks(tokens.load(write_raw(tmp_path / "a.bin", values, "<u4"), dtype="u4"), 100)
    with pytest.raises(DataError, match="holds 4294967196"):
        rows[50]


@pytest.mark.parametrize(
    "content", [b"<html><body>403 Forbidden</body></html>\n", b"PK\x03\x04" + bytes(40)]
)
def test_other_files_named_bin(tmp_path, content):
    (tmp_path / "a.bin").write_bytes(content)
    with pytest.raises(DataError, match="does not look like tokens"):
        tokens.load(tmp_path / "a.bin")


@pytest.mark.parametrize(
    "array",
    [np.ones(4), np.array([{}]), np.ones((2, 2, 2), int), np.ones((2, 3), int, order="F")],
)
def test_npy_that_holds_no_tokens(tmp_path, array):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(DataError, match="a.npy .*Save"):
        tokens.load(tmp_path / "a.npy")
