import os
import pickle
import shutil

import numpy as np
import pytest

from jaxdata import DataError, DataWarning, loader, tokens
from tests.helpers import (
    DATA,
    BytesRead,
    documents_of,
    random_documents,
    run_python,
    write_llmc,
    write_megatron,
    write_raw,
)
from tests.sizes import shrink


def test_folders_and_globs_are_in_natural_order_and_lists_as_given(tmp_path):
    paths = [write_megatron(tmp_path / f"part{n}", [[n + 20]]) for n in (10, 2, 1)]
    (tmp_path / "README.md").write_text("notes")
    (tmp_path / "._part1.bin").write_text("x")
    for pattern in ("", "part*", "*.idx", "**/*.bin"):
        assert documents_of(tokens.load(tmp_path / pattern)) == [[21], [22], [30]]
    assert documents_of(tokens.load([*paths, paths[0]])) == [[30], [22], [21], [30]]
    assert len(tokens.load(sorted(tmp_path.glob("part*")))) == 3


def test_a_name_with_brackets_is_a_name(tmp_path):
    assert documents_of(tokens.load(write_raw(tmp_path / "a[1].bin", [5]))) == [[5]]


def test_a_document_ends_with_its_file(tmp_path, monkeypatch):
    shrink(monkeypatch, scan_chunk=2)
    paths = [write_raw(tmp_path / "a.bin", [5, 9, 9, 6]), write_llmc(tmp_path / "b.bin", [7, 9, 8])]
    assert documents_of(tokens.load(paths, eos_id=9)) == [[5, 9], [9], [6], [7], [9, 8]]
    assert documents_of(tokens.load(paths)) == [[5, 9, 9, 6], [7, 9, 8]]


def test_training_and_validation_files_are_not_mixed(tmp_path):
    for name in ("train.bin", "fineweb_val_000.bin"):
        write_raw(tmp_path / name, [5])
    with pytest.raises(DataError, match="both training and held-out.*glob"):
        tokens.load(tmp_path)
    with pytest.warns(DataWarning, match="both training and held-out"):
        tokens.load(tmp_path / "*.bin")


@pytest.mark.parametrize(
    ("path", "message"),
    [("*.bin", "matches no file"), ("a.bin", "does not exist"), ("", "holds no token files")],
)
def test_nothing_found(tmp_path, path, message):
    with pytest.raises(DataError, match=message):
        tokens.load(tmp_path / path)


def test_a_shard_that_is_gone_is_not_skipped(tmp_path):
    write_megatron(tmp_path / "a", [[5]])
    write_megatron(tmp_path / "b", [[5]]).unlink()
    with pytest.raises(DataError, match="b.bin is missing, though .*b.idx"):
        tokens.load(tmp_path)
    (tmp_path / "b.bin").symlink_to("nowhere")
    with pytest.raises(DataError, match="link to nowhere"):
        tokens.load(tmp_path)


def test_pythias_rows_straddle_its_files(tmp_path):
    stream = np.arange(100, 100 + 5 * 2049)
    for number, part in enumerate(np.array_split(stream, 3)):
        write_raw(tmp_path / f"document-0000{number}-of-00002.bin", part)
    (tmp_path / "document.idx").touch()
    rows = tokens.blocks(tokens.load(tmp_path), 2048, stride=2049)
    np.testing.assert_array_equal(rows.read(range(5))["target_ids"], stream.reshape(5, -1)[:, 1:])
    (tmp_path / "document-00001-of-00002.bin").unlink()
    for path in (tmp_path, tmp_path / "*.bin"):
        with pytest.warns(DataWarning, match="only 2 of the parts"):
            tokens.load(path)
    (tmp_path / "document-00000-of-00002.bin").unlink()
    with pytest.warns(DataWarning, match="only 1 of the parts"):
        tokens.load(tmp_path)


def test_likely_mistakes_are_not_silent(tmp_path):
    for name in ("train", "val"):
        (tmp_path / name).mkdir()
        path = write_megatron(tmp_path / name / "0", [[5], [6]])
    with pytest.warns(DataWarning, match="train/0.bin and val/0.bin"):
        tokens.load(tmp_path / "**/*")
    (tmp_path / "README.md").write_text("notes.")
    with pytest.raises(DataError, match="README.md is listed among token files"):
        tokens.load([path, tmp_path / "README.md"], dtype="uint16")
    raw = write_raw(tmp_path / "val/1.bin", [7, 8])
    with pytest.warns(DataWarning, match="1.bin has no index"):
        tokens.load(tmp_path / "val")
    with pytest.warns(DataWarning, match="eos_id=9 never occurs"):
        len(tokens.load(raw, eos_id=9))


@pytest.mark.slow
def test_thousands_of_shards_under_the_usual_file_limit(tmp_path):
    for number in range(3000):
        write_raw(tmp_path / f"{number}.bin", np.arange(7) + 7 * number + 100)
    code = """
import resource, sys, jaxdata
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
corpus = jaxdata.tokens.load(sys.argv[1])
(batch,) = jaxdata.loader(jaxdata.tokens.blocks(corpus, 5), 4199, seed=0)
assert sorted(batch["input_ids"].ravel()) == list(range(100, 100 + 5 * 4199))
assert len(corpus) == 3000
"""
    run_python(code, tmp_path)


def test_more_than_two_to_the_32_tokens_open_from_samples(tmp_path):
    with (tmp_path / "a.bin").open("wb") as sparse:
        sparse.seek(2 * 2**32)
        sparse.write(np.arange(100, 109, dtype="<u2").tobytes())
    with BytesRead() as read:
        corpus = tokens.load(
            [tmp_path / "a.bin", write_raw(tmp_path / "b.bin", range(109, 117))], eos_id=110
        )
        rows = tokens.blocks(corpus, 8, segments=True)
        batches = iter(loader(rows, 2))
        batches.set_state(batches.get_state() | {"rows": 2**29})
        batch = next(batches)
        assert corpus.num_tokens == 2**32 + 17
    assert batch["input_ids"].ravel().tolist() == list(range(100, 116))
    assert batch["segment_ids"][1].tolist() == [1, 2, 2, 3, 3, 3, 3, 3]
    assert read.count < 5_000_000  # With any modules that are imported on the way.


def test_fingerprints_follow_content_and_options_but_not_paths(tmp_path):
    path = DATA / "tokens/small.raw.bin"
    copy = shutil.copy(path, tmp_path / "other.bin")
    corpus = tokens.load(path)
    assert tokens.load(copy).fingerprint == corpus.fingerprint
    write_raw(copy, np.fromfile(path, "<u2")[::-1])
    sources = [
        tokens.blocks(corpus, 8),
        tokens.blocks(corpus, 9),
        tokens.blocks(corpus, 8, stride=4),
        tokens.blocks(corpus, 8, tail="pad"),
        tokens.blocks(corpus, 8, segments=True),
        tokens.blocks(tokens.load(path, eos_id=50256), 8, segments=True),
        tokens.blocks(tokens.load(copy), 8),
    ]
    assert len({source.fingerprint for source in sources}) == len(sources)


def test_a_corpus_pickles_as_paths_and_notices_other_content(tmp_path):
    path = write_raw(tmp_path / "a.bin", np.arange(60_000))
    rows = tokens.blocks(tokens.load(path, eos_id=7), 8, segments=True)
    rows[0]
    pickled = pickle.dumps(rows)
    assert len(pickled) < 2000
    write_raw(path, np.arange(60_000) + 1)
    with pytest.raises(DataError, match="changed after it was opened"):
        pickle.loads(pickled)


def test_a_scan_is_cached_until_the_file_is_edited(tmp_path, cache):
    stream = np.concatenate(random_documents(0, 5000))
    path = write_raw(tmp_path / "a.bin", stream)
    assert len(tokens.load(path, eos_id=999)) == 5000
    corpus = tokens.load(path, eos_id=999)
    with BytesRead() as read:
        assert len(corpus) == 5000
    assert read.count < 8 * 5000 + stream.size / 20  # The entry is read for its checksum.

    stream[2000 + np.argmax(stream[2000:] == 999)] = 5  # Between the sampled blocks.
    os.utime(write_raw(path, stream), (0, 0))
    assert len(tokens.load(path, eos_id=999)) == 4999
