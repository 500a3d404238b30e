import json
import pickle
import shutil
import struct
import zipfile

import numpy as np
import pytest

import jaxdata
from jaxdata import DataError, DataWarning, tokens
from jaxdata._util.tokenizer_identity import warn_of_other_tokenizers
from tests.helpers import DATA, documents_of, every_row, random_documents, write_megatron, write_raw
from tests.tiny_tokenizer import tiny_tokenizer
from tests.tokens.trainers import write_litdata, write_litgpt, write_olmo

DOCUMENTS = random_documents(1, 12)
STREAM = [id for document in DOCUMENTS for id in document]


def stream_of(corpus):
    return [id for document in documents_of(corpus) for id in document]


@pytest.mark.parametrize(("dtype", "code"), [("<u2", 8), ("<i4", 4)])
def test_litgpt_gives_the_tokens_and_no_header_or_fill(tmp_path, dtype, code):
    write_litgpt(tmp_path, DOCUMENTS, dtype=dtype, code=code)
    assert stream_of(tokens.load(tmp_path)) == STREAM + [999] * (-len(STREAM) % 64)
    corpus = tokens.load(tmp_path, eos_id=999)
    assert stream_of(corpus) == stream_of(pickle.loads(pickle.dumps(corpus))) == STREAM
    with pytest.raises(DataError, match="records its own"):
        tokens.load(tmp_path, dtype="int64")


def test_a_separator_that_ends_a_full_file_is_no_fill(tmp_path):
    write_litgpt(tmp_path, [[1, 5, 6], [1, 7], [1, 8]], size=4, fill=1)
    assert stream_of(tokens.load(tmp_path, eos_id=1)) == [1, 5, 6, 1, 7, 1, 8]


def test_a_mask_as_wide_as_its_ids_and_tokens_named_like_labels(tmp_path):
    np.array([5, 6, 7, 8], "<u2").tofile(tmp_path / "train_input_ids.bin")
    np.array([0, 0, 1, 1], "<u2").tofile(tmp_path / "train_loss_mask.bin")
    assert tokens.blocks(tokens.load(tmp_path), 3)[0]["target_ids"].tolist() == [-100, 7, 8]
    named = (tmp_path / "train_input_ids.bin").rename(tmp_path / "drug_labels.bin")
    with pytest.warns(DataWarning, match="is read as tokens, though its name"):
        assert stream_of(tokens.load(named)) == [5, 6, 7, 8]


def test_tinyllamas_separator_leads_and_its_fill_is_told(tmp_path):
    documents = [[1, *document[:-1], 7] for document in DOCUMENTS]
    write_litgpt(tmp_path, documents, size=1000, fill=1)
    assert documents_of(tokens.load(tmp_path, eos_id=1)) == documents
    fill = 1000 - sum(map(len, documents))
    with pytest.warns(DataWarning, match=f"ends in {fill} copies of the id 1.*eos_id=1"):
        assert tokens.load(tmp_path).num_tokens == 1000


@pytest.mark.parametrize(
    ("form", "dtype"),
    [("no_header_tensor:16", "<i4"), ("no_header_tensor:18", "<i8"), ("no_header_numpy:5", "<u2")],
)
def test_litdata_by_folder_index_glob_or_list(tmp_path, form, dtype):
    write_litdata(tmp_path, DOCUMENTS, form, dtype)
    for path in (tmp_path, tmp_path / "index.json"):
        assert documents_of(tokens.load(path)) == DOCUMENTS
    for paths in (tmp_path / "*", sorted(tmp_path.iterdir())):
        assert documents_of(tokens.load(paths)) == DOCUMENTS[6:] + DOCUMENTS[:6]


def test_litdata_that_cannot_be_read_is_never_raw_tokens(tmp_path):
    def refused(message, path=tmp_path):
        with pytest.raises(DataError, match=message):
            tokens.load(path, dtype="int32")

    write_litdata(tmp_path, DOCUMENTS, compression="zstd")
    refused("compressed")
    write_litdata(tmp_path, DOCUMENTS, form="jpeg")
    refused(r"items \(jpeg\).*TokensLoader")
    index = write_litdata(tmp_path, DOCUMENTS) / "index.json"
    index.write_text(index.read_text().replace('"dim"', '"other"'))
    refused("TokensLoader")
    write_litdata(tmp_path, DOCUMENTS)
    (tmp_path / "chunk-0-0.bin").rename(tmp_path / "a.bin")
    refused("no index.json beside it lists it", tmp_path / "a.bin")
    with pytest.warns(DataWarning, match="a.bin is left out"):
        refused("chunk-0-0.bin is missing")
    index.unlink()
    refused("no index.json", tmp_path / "chunk-1-0.bin")


@pytest.mark.parametrize("dtype", ["<u2", "<u4"])
@pytest.mark.parametrize("bounds", [False, True])
def test_olmos_mask_decides_the_targets(tmp_path, dtype, bounds):
    write_olmo(tmp_path, DOCUMENTS, dtype, bounds)
    expected = [id for document in DOCUMENTS for id in document[1:] if id % 2]
    for paths in (tmp_path, tmp_path / "*.npy", tmp_path / "token*", sorted(tmp_path.glob("*npy"))):
        corpus = tokens.load(paths, eos_id=None if bounds else 999)
        assert documents_of(corpus) == DOCUMENTS
        targets = every_row(tokens.blocks(corpus, 16, segments=True, tail="pad"))["target_ids"]
        assert targets[targets >= 0].tolist() == expected


def test_a_mask_saved_by_numpy(tmp_path):
    np.save(tmp_path / "input_ids.npy", [[5, 6, 7], [8, 9, 4]])
    np.save(tmp_path / "label_mask.npy", [[False, False, True], [False, True, False]])
    rows = every_row(tokens.pad(tokens.load(tmp_path), 2))
    assert rows["target_ids"].tolist() == [[-100, 7], [9, -100]]


def test_a_lost_cut_or_lone_mask_is_an_error(tmp_path):
    mask = write_olmo(tmp_path, DOCUMENTS) / "labels_mask_part_0001.npy"
    with pytest.raises(DataError, match="holds a mask"):
        tokens.load(mask, dtype="uint8")
    mask.write_bytes(mask.read_bytes()[:-1])
    with pytest.raises(DataError, match=r"part_0001\.npy does not match"):
        tokens.load(tmp_path, dtype="uint32")
    mask.unlink()
    with pytest.raises(DataError, match="has no loss mask beside it"):
        tokens.load(tmp_path, dtype="uint32")


@pytest.mark.parametrize(
    "name", ["attention_mask", "labels", "train_offsets", "position_ids_0001", "a.index"]
)
def test_arrays_beside_tokens_are_left_out_aloud(tmp_path, name):
    np.save(tmp_path / "input_ids.npy", STREAM)
    np.save(tmp_path / f"{name}.npy", np.arange(9))
    for paths in (tmp_path, tmp_path / "*", list(tmp_path.iterdir())):
        with pytest.warns(DataWarning, match=f"{name}.npy holds .* left out"):
            assert stream_of(tokens.load(paths)) == STREAM
    with pytest.raises(DataError, match="not tokens"):
        tokens.load(tmp_path / f"{name}.npy")


def test_megatrons_order_is_left_out_and_like_names_are_not(tmp_path):
    write_megatron(tmp_path / "a", DOCUMENTS)
    for name in ("a_indexmap_9ns_doc_idx", "f3-GPTDataset-shuffle_index", "law_index_2", "damask"):
        np.save(tmp_path / f"{name}.npy", [5])
    assert stream_of(tokens.load(tmp_path)) == [*STREAM, 5, 5]


def test_a_dtype_does_not_make_other_files_tokens(tmp_path):
    write_raw(tmp_path / "flags.npy", [0, 0, 1, 1] * 8, bool)
    (tmp_path / "stats.json").write_text("{}")
    (tmp_path / "gpt2.bin").write_bytes(struct.pack("<256i", 20240328, 2, *[0] * 254) + b"ab")
    shutil.copy(DATA / "tokens/small.megatron.idx", tmp_path / "renamed.bin")
    with zipfile.ZipFile(tmp_path / "args.bin", "w") as archive:
        archive.writestr("a", "bc")
    for path in tmp_path.iterdir():
        with pytest.raises(DataError, match="does not look like tokens"):
            tokens.load(path, dtype="uint16")


IDS = [5, 6, 7, 8, 9]


@pytest.mark.parametrize(
    "example",
    [
        {"input_ids": IDS, "attention_mask": [1, 1, 1, 2, 2]},
        {"input_ids": IDS, "position_ids": [0, 1, 2, 0, 1], "labels": IDS},
        {"input_ids": [0, *IDS, 0], "attention_mask": [0, 4, 4, 4, 5, 5, 0]},
        {
            "input_ids": [0, *IDS],
            "attention_mask": [0, *[1] * 5],
            "position_ids": [1, 2, 3, 4, 2, 3],
        },
        {"input_ids": IDS, "position_ids": [0, 1, 2, 0, 1], "seq_lengths": [3, 2]},
        {"input_ids": IDS[:-1], "target_ids": IDS[1:], "attention_mask": [1, 1, 1, 2]},
    ],
)
def test_no_target_crosses_between_numbered_sequences(example):
    row = tokens.pad(tokens.from_arrays([example]), 4)[0]
    assert row["target_ids"].tolist() == [6, 7, -100, 9]
    assert row["segment_ids"].tolist() == [1, 1, 1, 2]
    assert row["positions"].tolist() == [0, 1, 2, 0]


def test_sequences_that_were_shifted_alone_keep_their_last_target():
    example = {"input_ids": [5, 6, 8], "target_ids": [6, 7, 9], "position_ids": [0, 1, 0]}
    row = tokens.pad(tokens.from_arrays([example]), 3)[0]
    assert (row["target_ids"].tolist(), row["segment_ids"].tolist()) == ([6, 7, 9], [1, 1, 2])


@pytest.mark.parametrize("positions", [[0, 1, 2, 0, 0], [3, 4, 9, 10, 11], [[0] * 5] * 3])
def test_positions_that_divide_nothing_change_nothing(positions):
    example = {"input_ids": IDS, "labels": [5, 6, 7, -100, -100]}
    corpora = [tokens.from_arrays([example | more]) for more in ({}, {"position_ids": positions})]
    assert corpora[0].fingerprint == corpora[1].fingerprint


def test_a_corpus_knows_its_tokenizer_and_a_join_of_two_warns(tmp_path):
    other = tiny_tokenizer()
    other.add_tokens(["more"])
    made = {"a": {}, "b": {}, "c": {"tokenizer": other}, "d": {"eos_id": 3}}
    a, b, c, d = (
        tokens.tokenize(
            [f"{name} cat"] * 9, tmp_path / name, **{"tokenizer": tiny_tokenizer(), **o}
        )
        for name, o in made.items()
    )
    stored = json.loads((tmp_path / "a/tokens.manifest.json").read_text())["tokenizer"]
    corpus = tokens.load([a, b])
    assert corpus.tokenizer == jaxdata.split(corpus, 0.5)[1].tokenizer == stored
    assert tokens.from_arrays([IDS]).tokenizer is None
    with pytest.warns(DataWarning, match="a/tokens-00000.bin and .*c/.* different tokenizers"):
        assert tokens.load([a, b, c]).tokenizer is None
    with pytest.warns(DataWarning, match="one tokenizer|different tokenizers"):
        tokens.load([a, d])


def test_datatroves_tokenizers_are_compared_by_name(tmp_path):
    for number, name in enumerate(["gpt2|2", "gpt2", "Unknown Tokenizer|2", "bert|2"]):
        write_raw(tmp_path / f"{number}.ds", STREAM)
        (tmp_path / f"{number}.ds.metadata").write_text(f"{name}\n9\n9 T")
    assert tokens.load(tmp_path / "[012].ds").tokenizer == {"name": "gpt2"}
    with pytest.warns(DataWarning, match="'gpt2' and 'bert'"):
        tokens.load(tmp_path)


def test_the_best_evidence_decides():
    old = {"name": "a", "fingerprint": "1", "eos_id": 0}
    new = old | {"vocabulary": "v"}
    warn_of_other_tokenizers({"a": new, "b": new | {"name": "b", "fingerprint": "2"}, "c": None})
    warn_of_other_tokenizers({"a": new, "b": old | {"name": "b"}})
    for other, message in [
        (new | {"vocabulary": "w"}, "vocabularies differ"),
        (old | {"fingerprint": "2"}, "only the chat template"),
        (new | {"eos_id": 2}, "end-of-text id 0, and b has 2"),
    ]:
        with pytest.warns(DataWarning, match=message):
            warn_of_other_tokenizers({"a": new, "b": other})
