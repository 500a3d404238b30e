import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxdata import DataError, loader, tokens
from tests.helpers import (
    assert_good_source,
    assert_same,
    random_documents,
    write_llmc,
    write_megatron,
    write_raw,
)


def naive_row(documents, start, length):
    stream = [(id, number) for number, document in enumerate(documents) for id in document]
    window = stream[start : start + length + 1]
    cells, segment, position = [], 1, 0
    for (id, document), (target, next_document) in zip(window, window[1:], strict=False):  # noqa: RUF007
        same = document == next_document
        cells.append((id, target, target if same else -100, same, segment, position))
        segment, position = (segment, position + 1) if same else (segment + 1, 0)
    cells += [(0, -100, -100, 0, 0, 0)] * (length - len(cells))
    inputs, plain_targets, targets, weights, segments, positions = zip(*cells, strict=True)
    return {"input_ids": inputs, "target_ids": plain_targets}, {
        "input_ids": inputs,
        "target_ids": targets,
        "target_weights": weights,
        "segment_ids": segments,
        "positions": positions,
    }


@given(
    seed=st.integers(0, 99),
    length=st.integers(1, 40),
    stride=st.none() | st.integers(1, 50),
    tail=st.sampled_from(["drop", "pad"]),
    kind=st.sampled_from(["raw", "llm.c", "megatron"]),
)
def test_rows_match_a_naive_version(tmp_path_factory, seed, length, stride, tail, kind):
    folder = tmp_path_factory.mktemp("blocks")
    documents = random_documents(seed, 12)
    if kind == "llm.c":
        documents = [document[::-1] for document in documents]
    documents[3] = [500, 501] if kind == "raw" else documents[3]  # Ended only by its file.
    for number in range(3):
        part = documents[4 * number : 4 * number + 4]
        if kind == "megatron":
            write_megatron(folder / str(number), part)
        else:
            write = write_raw if kind == "raw" else write_llmc
            write(folder / f"{number}.bin", np.concatenate(part))
    corpus, step = tokens.load(folder, eos_id=999), stride or length

    starts = list(range(0, corpus.num_tokens - length, step))
    targets_left = starts[-1] + length + 1 < corpus.num_tokens
    if tail == "pad" and targets_left and starts[-1] + step + 1 < corpus.num_tokens:
        starts.append(starts[-1] + step)
    for segments in (False, True):
        rows = tokens.blocks(corpus, length, stride=stride, segments=segments, tail=tail)
        assert_same(list(rows), [naive_row(documents, s, length)[segments] for s in starts])
        assert_good_source(rows)


def test_a_padded_pass_counts_every_target_once(tmp_path):
    corpus = tokens.load(write_raw(tmp_path / "a.bin", range(100, 60_000)))
    batches = list(loader(tokens.blocks(corpus, 512, tail="pad"), 32, seed=0))
    targets = np.concatenate([batch["target_ids"].ravel() for batch in batches])
    assert targets.dtype == np.int32
    assert sorted(targets[targets != -100]) == list(range(101, 60_000))


def test_inputs_and_targets_share_no_memory(tmp_path):
    rows = tokens.blocks(tokens.load(write_raw(tmp_path / "a.bin", range(100, 110))), 4)
    batch = rows.read([0, 1])
    batch["target_ids"][:] = -100
    assert batch["input_ids"].ravel().tolist() == list(range(100, 108))


def test_bad_input_names_its_cause(tmp_path):
    corpus = tokens.load(write_raw(tmp_path / "a.bin", range(100, 108)))
    with pytest.raises(DataError, match="a.bin has 8 tokens, and one row of length 8 needs 9"):
        tokens.blocks(corpus, 8)
    assert len(tokens.blocks(corpus, 8, tail="pad")) == 1
    with pytest.raises(DataError, match="tail must be one of"):
        tokens.blocks(corpus, 4, tail="keep")
    with pytest.raises(DataError, match="tokens.load"):
        tokens.blocks("a.bin", 4)
    with pytest.raises(DataError, match="Make rows from it first"):
        loader(corpus, 2)
