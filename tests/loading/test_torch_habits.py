"""Data sets, transforms and collates as they are written for torch's DataLoader."""

import contextlib
import random
import time

import datasets
import numpy as np
import pytest
from PIL import Image

import jaxdata
from jaxdata import DataError, DataWarning, loader
from tests.optional import torch


def first(*arguments, **options):
    return next(iter(loader(*arguments, **options)))


def test_a_collate_gets_tuples_as_tuples():
    def collate(rows):
        texts, labels, weights = zip(*rows, strict=True)
        return {"length": list(map(len, texts)), "y": np.multiply(labels, weights)}

    rows = [("good film", 1, 3), ("bad", 2, 5)]
    batch = first(jaxdata.select(rows, [1, 0]), 2, collate=collate)
    assert (batch["length"].tolist(), batch["y"].tolist()) == ([3, 9], [10, 3])
    assert jaxdata.as_source(rows).fingerprint != jaxdata.as_source(rows[::-1]).fingerprint
    with pytest.raises(DataError, match="3 items with no names. Return a dict"):
        first(rows, 2, collate=lambda rows: tuple(zip(*rows, strict=True)))


@pytest.mark.parametrize("kind", ["tensors", "pairs", "formatted"])
def test_torchs_own_collate_gives_what_it_gives_in_torch(kind):
    x, y = torch.arange(6.0).reshape(3, 2), torch.arange(3, dtype=torch.int8)
    data = {
        "tensors": torch.utils.data.TensorDataset(x, y),
        "pairs": list(zip(x, y, strict=True)),
        "formatted": datasets.Dataset.from_dict({"input": x, "target": y}).with_format("torch"),
    }[kind]
    expected = next(iter(torch.utils.data.DataLoader(data, 2)))
    expected = expected.values() if kind == "formatted" else expected
    batch = first(data, 2, collate=torch.utils.data.default_collate)
    for key, each in zip(("input", "target"), expected, strict=True):
        np.testing.assert_array_equal(batch[key], each.numpy(), strict=True)


def test_a_dataset_in_torchs_format_keeps_its_channels_first():
    pytest.importorskip("torch")
    data = datasets.Dataset.from_dict({"im": [Image.new("RGB", (5, 4))] * 2}).with_format("torch")
    assert first(data, 2)["im"].shape == (2, *data[0]["im"].shape) == (2, 3, 4, 5)


def test_a_transform_that_works_in_place_leaves_the_data_alone():
    def spoil(row, _rng):
        row["grid"][0][0] += 1
        row["image"].putpixel((0, 0), row["image"].getpixel((0, 0)) + 1)
        return row

    rows = [{"grid": [[0]], "image": Image.new("L", (1, 1))}]
    batch = first(rows, 3, epochs=3, transform=spoil)
    assert batch["grid"].ravel().tolist() == batch["image"].ravel().tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    "options",
    [
        {"transform": lambda _row, _rng: {"x": random.random()}, "threads": 2},
        {"collate": lambda rows: {"x": [random.random() for _ in rows]}},
    ],
)
def test_global_randomness_outside_worker_processes_warns_on_resuming(options):
    batches = iter(loader({"n": np.arange(8)}, 2, **options))
    with pytest.warns(DataWarning, match="transform or the collate gives different values"):
        batches.set_state(batches.get_state())


@pytest.mark.parametrize("place", ["transform", "collate"])
def test_a_generator_that_workers_would_copy_warns(place):
    own = np.random.default_rng(0)
    function = {
        "transform": lambda _row, _rng: {"x": own.random()},
        "collate": lambda rows: {"x": own.random(len(rows))},
    }[place]
    with pytest.warns(DataWarning, match="a generator of its own") as caught:
        list(loader({"n": np.arange(8)}, 2, processes=1, **{place: function}))
    assert len(caught) == 1


def test_the_fingerprint_is_taken_before_threads_draw_random_numbers():
    class Flips:
        def __len__(self):
            return 4096

        def __getitem__(self, index):
            time.sleep(0.0002)
            return {"n": index, "flipped": random.random() < 0.1}

    expected = jaxdata.as_source(Flips()).fingerprint
    for _ in range(12):
        with contextlib.closing(iter(loader(Flips(), 8, threads=4))) as batches:
            next(batches)
            assert batches.get_state()["fingerprint"] == expected
        time.sleep(0.01)


def test_each_epochs_workers_see_what_has_changed():
    setting = {"scale": np.zeros(5000)}

    def scaled(_row, _rng):
        return {"x": setting["scale"][-1]}

    batches, seen = loader({"n": np.arange(2)}, 2, transform=scaled, processes=1), []
    for epoch in range(3):
        setting["scale"] = np.full(5000, epoch)
        seen += [batch["x"][0] for batch in batches.epoch(epoch)]
    assert seen == [0, 1, 2]


def test_closing_does_not_wait_for_a_row_that_hangs(tmp_path):
    def hang(row, _rng):
        if row["n"] == 2:
            (tmp_path / "started").touch()
            time.sleep(120)
            (tmp_path / "finished").touch()
        return row

    batches = iter(loader({"n": np.arange(4)}, 2, transform=hang, processes=1))
    batches.start_prefetch()
    while not (tmp_path / "started").exists():
        time.sleep(0.01)
    batches.close()
    assert not (tmp_path / "finished").exists()
