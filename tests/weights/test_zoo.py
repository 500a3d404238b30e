import json
import os
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxdata
from jaxdata import DataError, checkpoints, weights
from tests.helpers import DATA, BytesRead, assert_good_source, every_row, run_python
from tests.optional import torch
from tests.sizes import shrink

ZOO = DATA / "rpg/zoo"


@given(window=st.integers(1, 30), granularity=st.integers(0, 2), in_memory=st.booleans())
def test_windows_cover_every_token_once(window, granularity, in_memory):
    tokenizer = weights.fit(ZOO, token_size=16, granularity=granularity, fill_value=-7)
    paths, count = sorted(ZOO.iterdir()), tokenizer.num_tokens
    source = weights.zoo(
        [dict(checkpoints.read(p)) for p in paths] if in_memory else ZOO, tokenizer, window=window
    )
    assert len(source) == 3 * -(-count // window)
    assert_good_source(source)
    rows = every_row(source)
    assert rows.pop("checkpoint_id").tolist() == sorted([0, 1, 2] * (len(source) // 3))
    for number, path in enumerate(paths):
        own = {key: value.reshape(3, -1, *value.shape[2:])[number] for key, value in rows.items()}
        np.testing.assert_array_equal(own["tokens"][:count], tokenizer.encode(path))
        np.testing.assert_array_equal(own["mask"][:count], tokenizer.mask)
        np.testing.assert_array_equal(own["coordinates"][:count], tokenizer.coordinates)
        assert own["token_index"][:count].tolist() == list(range(count))
        assert not own["mask"][count:].any()
        assert (own["tokens"][count:] == -7).all()


def test_a_window_reads_only_its_own_bytes_and_a_file_is_indexed_once(tmp_path):
    checkpoints.write(
        {"a": np.arange(9e4, dtype="f4"), "b": np.arange(9e4, dtype="f4")}, tmp_path / "a.pt"
    )
    source = weights.zoo(tmp_path, weights.fit(tmp_path, token_size=100), window=8)
    source[0]
    with BytesRead() as read:
        source[112]
    assert 3200 <= read.count < 4000


def test_conditions_and_filler():
    tokenizer = weights.fit(ZOO, token_size=16)
    (batch,) = jaxdata.loader(weights.zoo(ZOO, tokenizer, condition=weights.from_name("class")), 4)
    assert batch["condition"].tolist() == [7, 8, 9, 0]
    assert not batch["mask"][3].any()
    both = weights.zoo(ZOO, tokenizer, condition=weights.from_name("acc", "class"))
    assert both[1]["condition"].tolist() == [0.91, 8]
    with pytest.raises(DataError, match="no part such as _seed12"):
        weights.zoo(ZOO, tokenizer, condition=weights.from_name("seed"))
    with pytest.raises(DataError, match="each of the 3 models"):
        weights.zoo(ZOO, tokenizer, condition=[1, 2])


def test_a_folder_is_sorted_whatever_its_formats_and_strangers(tmp_path):
    for name, value in {"10.safetensors": 3, "2.pt": 2, "1": 1}.items():
        checkpoints.write({"w": np.array([0.0, value])}, tmp_path / name)
    (tmp_path / "README.md").write_text("notes")
    (tmp_path / "logs").mkdir()
    tokenizer = weights.fit(tmp_path, token_size=2)
    decoded = tokenizer.decode(every_row(weights.zoo(tmp_path, tokenizer))["tokens"])
    np.testing.assert_allclose(decoded["w"][:, 1], [1, 2, 3], atol=1e-6)


def test_a_file_that_is_overwritten_is_noticed(tmp_path):
    folder, tokenizer = shutil.copytree(ZOO, tmp_path / "zoo"), weights.fit(ZOO, token_size=16)
    source = weights.zoo(folder, tokenizer)
    assert source.fingerprint == weights.zoo(ZOO, tokenizer).fingerprint
    source[0]
    first, second, _ = sorted(folder.iterdir())
    os.utime(shutil.copy(second, first), (0, 0))
    assert weights.zoo(folder, tokenizer).fingerprint != source.fingerprint
    with pytest.raises(DataError, match="rewritten"):
        source[0]


@pytest.mark.long
def test_ten_thousand_files_under_the_usual_file_limit(tmp_path):
    checkpoints.write({"w": np.arange(4.0)}, tmp_path / "0.safetensors")
    for number in range(1, 10_000):
        os.link(tmp_path / "0.safetensors", tmp_path / f"{number}.safetensors")
    code = """
import resource, sys, jaxdata
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
zoo = jaxdata.weights.zoo(sys.argv[1], jaxdata.weights.fit(sys.argv[1], token_size=4))
assert sum(batch["valid"].sum() for batch in jaxdata.loader(zoo, 500, seed=0)) == 10_000
"""
    run_python(code, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("granularity", range(3))
def test_threads_and_chunks_change_nothing(monkeypatch, granularity):
    tokenizer = weights.fit(ZOO, token_size=16, granularity=granularity)
    expected = every_row(weights.zoo(ZOO, tokenizer))["tokens"]
    shrink(monkeypatch, weights_for_a_thread=1, weight_chunk=7)
    monkeypatch.setattr(os, "cpu_count", lambda: 4)
    # Memory is recycled, so a stretch that no thread writes will hold these NaNs.
    source, rows = weights.zoo(ZOO, tokenizer), np.arange(300) % len(expected)
    source.read(rows)["tokens"].fill(np.nan)
    np.testing.assert_array_equal(source.read(rows)["tokens"], expected[rows])


def save_in_shards(state, path):
    path.mkdir(exist_ok=True)
    for name, value in state.items():
        checkpoints.write({name: value}, path / f"{name}.safetensors", overwrite=True)
    places = {name: f"{name}.safetensors" for name in state}
    (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def save_beside_a_transposed(state, path):
    torch.save(state | {"t": torch.arange(6.0).reshape(2, 3).T}, path)


def save_transposed(state, path):
    torch.save({name: value.T.contiguous().T for name, value in state.items()}, path)


def large_state(shift=0):
    values = torch.arange(200_000.0) + shift
    return {"a": values.reshape(2, -1), "b": -values.reshape(500, -1)}


@pytest.mark.parametrize("save", [save_in_shards, save_beside_a_transposed])
def test_a_window_reads_only_its_own_bytes_however_the_rest_is_stored(tmp_path, save):
    save(large_state(), tmp_path / "model")
    tokenizer = weights.fit([tmp_path / "model"], token_size=100)
    source = weights.zoo([tmp_path / "model"], tokenizer, window=6)
    source[0]
    with BytesRead() as read:
        tokens = source[333]["tokens"]
    assert 2400 <= read.count < 3200
    np.testing.assert_array_equal(tokens, tokenizer.encode(tmp_path / "model")[1998:2004])


@pytest.mark.parametrize("granularity", range(3))
def test_a_window_of_a_strided_tensor_reads_only_its_own_rows(tmp_path, granularity):
    state = {"b": torch.arange(2e6).reshape(5000, 400)}
    save_transposed(state, tmp_path / "a.pt")
    tokenizer = weights.fit(tmp_path, token_size=900, granularity=granularity)
    source = weights.zoo(tmp_path, tokenizer, window=2)
    source[0]
    with BytesRead() as read:
        tokens = source[1]["tokens"]
    assert 0 < read.count < state["b"].nbytes / 100
    np.testing.assert_array_equal(tokens, tokenizer.encode(state)[2:4])


@pytest.mark.parametrize("save", [save_in_shards, save_beside_a_transposed, save_transposed])
def test_a_rewrite_is_noticed_however_the_tensors_are_stored(tmp_path, save):
    save(large_state(), tmp_path / "model")
    source = weights.zoo([tmp_path / "model"], weights.fit([tmp_path / "model"]))
    source[0]
    save(large_state(1), tmp_path / "model")
    for path in tmp_path.rglob("*"):
        os.utime(path, (0, 0))
    with pytest.raises(DataError, match="rewritten"):
        source[0]


def test_the_fingerprint_tells_adapters_on_one_backbone_apart(tmp_path):
    backbone = np.arange(1e5, dtype="f4")
    paths = [tmp_path / f"{number}.safetensors" for number in range(2)]
    for number, path in enumerate(paths):
        adapter = np.arange(4, dtype="f4") + number
        checkpoints.write({"a": backbone, "lora": adapter, "z": backbone + 1}, path)
    tokenizer = weights.fit(paths, include="lora")
    first, second = (weights.zoo(order, tokenizer) for order in (paths, paths[::-1]))
    assert first.fingerprint != second.fingerprint


def test_a_model_in_shards_is_one_member(tmp_path):
    save_in_shards(large_state(), tmp_path / "model")
    tokenizer = weights.fit([tmp_path / "model"])
    for zoo in (tmp_path, tmp_path / "model", f"{tmp_path}/*/*", f"{tmp_path}/**"):
        assert len(every_row(weights.zoo(zoo, tokenizer))["tokens"]) == 1


def test_a_deep_glob_finds_finished_orbax_folders(tmp_path):
    for name in ("a/0.pt", "a/1", "b/c/2", "b/3.orbax-checkpoint-tmp/default"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        checkpoints.write({"w": np.arange(3.0)}, tmp_path / name)
    assert len(weights.zoo(f"{tmp_path}/**", weights.fit([tmp_path / "a/1"]))) == 3
