"""Transforms, collates, workers and bad rows."""

import gc
import os
import random
import signal
import threading
from itertools import islice

import jax
import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxdata
from jaxdata import DataError, DataWarning, loader, tokens
from tests.helpers import Numbers, assert_same, make_mesh, run_python, write_raw
from tests.optional import torch

DATA = {"n": np.arange(20)}
WORKERS = [{}, {"threads": 3}, {"processes": 2}]


def noisy(row, rng):
    return row | {"noise": rng.random(2)}


def real(batches, key):
    return [
        each.tolist()
        for batch in batches
        for each in np.asarray(batch[key])[np.asarray(batch["valid"])]
    ]


def workers_alive():
    return [
        each for each in psutil.Process().children() if "workers.child" in " ".join(each.cmdline())
    ]


@given(
    before=st.integers(1, 30),
    after=st.integers(1, 30),
    steps=st.integers(0, 9),
    threads=st.integers(0, 4),
)
def test_augmentation_depends_only_on_the_position(before, after, steps, threads):
    def make(batch_size, threads=0):
        return iter(loader(DATA, batch_size, seed=1, epochs=2, transform=noisy, threads=threads))

    first, second = make(before, threads), make(after)
    seen = real(islice(first, steps), "noise")
    second.set_state(first.get_state())
    assert seen + real(second, "noise") == real(make(7), "noise")


def test_augmentation_differs_by_row_epoch_and_seed():
    runs = [loader(DATA, 8, seed=seed, epochs=3, transform=noisy) for seed in (1, 2)]
    assert len({each[0] for run in runs for each in real(run, "noise")}) == 120


@pytest.mark.parametrize("workers", WORKERS[1:])
def test_workers_with_a_sharding_change_neither_batches_nor_the_state(workers):
    def large(row, rng):
        return {"image": rng.integers(256, size=(200, 200), dtype=np.uint8), "meta": row}

    options = {"seed": 0, "epochs": 4, "transform": large}
    sharding = NamedSharding(make_mesh((4, 2)), P("data"))
    plain, sharded = (
        iter(loader(DATA, 36, **options)),
        iter(loader(DATA, 36, sharding=sharding, **options, **workers)),
    )
    assert_same(next(sharded), next(plain))
    assert sharded.get_state() == plain.get_state()
    assert_same(list(sharded), list(plain))


def test_threads_wait_for_rows_side_by_side():
    meeting = threading.Barrier(4, timeout=60)
    batch = loader(DATA, 4, transform=lambda row, _: {"place": meeting.wait()}, threads=4).at(0)
    assert sorted(batch["place"]) == [0, 1, 2, 3]


def test_a_transform_in_place_leaves_the_data_alone():
    def in_place(row, _):
        row["x"] += 1
        return row

    for data in {"x": np.zeros((2, 3))}, [{"x": np.zeros(3)}] * 2:
        assert real(loader(data, 2, epochs=2, transform=in_place), "x") == [[1, 1, 1]] * 4


def test_the_filler_of_a_transformed_source_is_still_its_blank(tmp_path):
    rows = tokens.blocks(tokens.load(write_raw(tmp_path / "a.bin", range(100, 107))), 2)
    batch = loader(rows, 4, transform=lambda row, _: {"y": row["target_ids"]}).at(0)
    assert batch["y"][2:].tolist() == [[105, 106], [-100, -100]]
    assert_same(list(loader(rows, 4, on_error="skip")), list(loader(rows, 4)))


@pytest.mark.slow
def test_a_torch_dataset_with_global_randomness_resumes_in_any_number_of_processes():
    class Augmented(torch.utils.data.Dataset):
        def __len__(self):
            return 40

        def __getitem__(self, index):
            import torch

            return torch.tensor([torch.rand(()), np.random.rand(), random.random()]), index  # noqa: NPY002

    whole = real(loader(Augmented(), 32, seed=0, epochs=2, processes=2), "input")
    assert len(np.unique(whole)) == 240
    first, second = (
        iter(loader(Augmented(), size, seed=0, epochs=2, processes=1)) for size in (8, 5)
    )
    seen = real(islice(first, 3), "input")
    second.set_state(first.get_state())
    assert seen + real(second, "input") == whole
    first.close()


@pytest.mark.parametrize(
    "draw", [random.random, np.random.default_rng().random], ids=["global", "own"]
)
def test_a_random_source_is_known_by_its_steady_keys(draw):
    class Augmented:
        def __init__(self, shift=0):
            self.shift = shift

        def __len__(self):
            return 9

        def __getitem__(self, index):
            return {"x": draw(), "label": index + self.shift}

    before, state = random.getstate(), iter(loader(Augmented(), 2)).get_state()
    assert random.getstate() == before
    with pytest.warns(DataWarning, match="different values each time.*processes="):
        iter(loader(Augmented(), 2)).set_state(state)
    with pytest.warns(DataWarning, match="different values each time"):
        loader(Augmented(), 2).epoch(3)
    (from_the_start := loader(Augmented(), 2)).epoch(0), from_the_start.epoch(1)
    with pytest.raises(DataError, match="other data"):
        iter(loader(Augmented(1), 2)).set_state(state)


class Unpicklable(Exception):
    def __init__(self, one, other):
        super().__init__(f"{one} {other}")


def fails_at(bad, error):
    def transform(row, _):
        if row["n"] in bad:
            raise error
        return row

    return transform


@pytest.mark.parametrize("workers", WORKERS)
def test_an_error_comes_in_its_turn_with_its_type_and_its_row(workers):
    batches = iter(loader(DATA, 4, transform=fails_at({13}, KeyError("Mine.")), **workers))
    assert real(islice(batches, 3), "n") == list(range(12))
    with pytest.raises(KeyError, match="(?s)Mine.*row 13"):
        next(batches)
    assert batches.get_state()["rows"] == 12
    assert not workers_alive()


def test_a_failed_batched_read_names_its_row():
    class Batched(list):
        def __getitems__(self, indices):
            return [self[index] for index in indices]

        def __getitem__(self, index):
            return {"x": 1 // (index - 5)}

    with pytest.raises(ZeroDivisionError, match="row 5"):
        list(loader(Batched(range(9)), 8))


def test_an_error_that_cannot_be_pickled_still_arrives():
    def transform(row, _):
        raise Unpicklable("odd", "one")

    with pytest.raises(RuntimeError, match="(?s)Unpicklable: odd one.*row 0.*in transform"):
        loader(DATA, 2, transform=transform, processes=1).at(0)
    lock = threading.Lock()
    with pytest.raises(DataError, match="must be pickled.*threads="):
        loader(DATA, 2, transform=lambda row, _: lock and row, processes=1).at(0)


@pytest.mark.parametrize(
    ("die", "ending"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL"),
        (lambda: os._exit(3), "exit status 3"),
    ],
)
def test_a_worker_that_dies_names_its_row_and_file(tmp_path, die, ending):
    np.savez(tmp_path / "a.npz", **DATA)
    batches = loader(
        tmp_path / "a.npz",
        8,
        transform=lambda row, _: die() if row["n"] == 13 else row,
        processes=2,
    )
    with pytest.raises(DataError, match=rf"{ending} while it made row 13 \(.*a.npz\)"):
        list(batches)
    assert not workers_alive()


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize(
    "collate", [None, lambda rows: {"n": [row["n"] for row in rows]}], ids=["stack", "collate"]
)
def test_skipped_rows_are_not_valid_and_are_counted(workers, collate):
    bad = {1, 6, 7, 8, 9, 10, 11, 19}  # With a whole batch, and one that filler repeats.
    options = {"transform": fails_at(bad, ValueError()), "on_error": "skip", "collate": collate}
    batches = iter(loader(DATA, 6, **options, **workers))
    with pytest.warns(DataWarning, match="Skipped row") as caught:
        found = list(batches)
    assert real(found, "n") == sorted(set(range(20)) - bad)
    assert [batch["n"].shape for batch in found] == [(6,)] * 4
    assert (batches.skipped, len(caught), batches.get_state()["rows"]) == (8, 8, 20)


def test_skipping_does_not_hide_a_transform_that_always_fails():
    with pytest.raises(DataError, match="1,000 consecutive rows.*ZeroDivisionError"):
        list(loader(DATA, 4, transform=lambda row, _: 1 / 0, on_error="skip"))


@pytest.mark.slow
def test_processes_end_with_their_iterator_but_stay_between_epochs():
    dataset = loader(DATA, 8, transform=lambda row, _: {"pid": os.getpid()}, processes=1)
    batches = iter(loader(DATA, 8, epochs=None, transform=noisy, processes=1))
    next(batches)
    assert len(workers_alive()) == 1
    batches.close()
    assert not workers_alive()
    assert len({pid for epoch in range(3) for pid in real(dataset.epoch(epoch), "pid")}) == 1
    del dataset
    gc.collect()
    assert not workers_alive()


def test_a_script_needs_no_guard_and_exits_quietly_and_its_workers_import_no_jax(tmp_path):
    code = """
import sys, numpy as np, jaxdata
print("started")
class Rows:
    def __len__(self): return 99
    def __getitem__(self, index): return {"jax": "jax" in sys.modules}
for workers in {"processes": 2}, {"threads": 2}:
    print(next(batches := iter(jaxdata.loader(Rows(), 2, epochs=None, **workers)))["jax"][0])
    globals()[str(workers)] = batches
"""
    result = run_python(code)
    assert (result.stdout.split(), result.stderr) == (["started", "False", "True"], "")


def test_collate_replaces_stacking_and_its_result_is_sharded():
    def longest(rows):
        width = max(len(row["ids"]) for row in rows)
        return [row["ids"] + [0] * (width - len(row["ids"])) for row in rows], [
            len(row["ids"]) for row in rows
        ]

    sharding = NamedSharding(make_mesh((2, 1)), P("data"))
    first, last = loader({"ids": [[1], [2, 2], [3, 3, 3]]}, 2, collate=longest, sharding=sharding)
    assert_same(first, {"input": [[1, 0], [2, 2]], "target": [1, 2], "valid": [1, 1]})
    assert_same(last, {"input": [[3, 3, 3]] * 2, "target": [3, 3], "valid": [1, 0]})
    assert isinstance(first["input"], jax.Array)
    with pytest.raises(DataError, match=r"collate returned 'n' with the shape \(\)"):
        list(loader(DATA, 2, collate=lambda rows: {"n": len(rows)}, sharding=sharding))


def test_a_users_batched_source_gets_workers_too():
    source = Numbers(20)
    assert_same(list(loader(source, 8, seed=0, threads=2)), list(loader(Numbers(20), 8, seed=0)))
    assert max(map(len, source.reads)) == 4
    mixture = jaxdata.mix({"a": DATA, "b": [{"n": 77}]}, {"a": 1, "b": 1}, size=9)
    assert_same(list(loader(mixture, 4, processes=1)), list(loader(mixture, 4)))
