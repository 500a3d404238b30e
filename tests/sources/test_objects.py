import collections
import json
import pickle

import datasets
import grain
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import jaxdata
from jaxdata import DataError, DataWarning, as_source, loader
from tests.helpers import DATA, assert_good_source, assert_same, every_row
from tests.optional import torch
from tests.sources.files import COLUMNS, COUNT, PIXELS, table

X, LABEL = COLUMNS.values()
ROWS = [{"x": x, "label": label} for x, label in zip(X, LABEL, strict=True)]
PAIRS = {"input": X, "target": LABEL}


def tensors():
    return torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(LABEL))


def shuffled_dataset():
    order = np.random.default_rng(0).permutation(COUNT)
    return datasets.Dataset(table().take(order)).select(order.argsort())


KINDS = {
    "dict": (lambda: COLUMNS, COLUMNS),
    "nested dict": (lambda: {"a": COLUMNS}, {"a": COLUMNS}),
    "tuple": (lambda: (X, LABEL), PAIRS),
    "named tuple": (lambda: collections.namedtuple("Columns", COLUMNS)(X, LABEL), COLUMNS),
    "one array": (lambda: X, {"input": X}),
    "strided": (lambda: {"x": np.asfortranarray(X)}, {"x": X}),
    "jax": (lambda: {"x": jnp.asarray(X)}, {"x": X}),
    "records": (
        lambda: np.array(list(zip(X, LABEL, strict=True)), [("x", "3f4"), ("label", "i2")]),
        COLUMNS,
    ),
    "list of images": (lambda: {"image": list(map(Image.fromarray, PIXELS))}, {"image": PIXELS}),
    "list of dicts": (lambda: ROWS, COLUMNS),
    "tuple of dicts": (lambda: tuple(ROWS), COLUMNS),
    "nested rows": (lambda: [{"a": row} for row in ROWS], {"a": COLUMNS}),
    "list of pairs": (lambda: list(zip(X, LABEL, strict=True)), PAIRS),
    "Dataset": (lambda: datasets.Dataset(table()), COLUMNS),
    "shuffled Dataset": (shuffled_dataset, COLUMNS),
    "formatted Dataset": (lambda: datasets.Dataset(table()).with_format("numpy", ["x"]), {"x": X}),
    "Arrow": (lambda: pa.concat_tables([table()[:5], table()[5:5], table()[5:]]), COLUMNS),
    "record batch": (lambda: table().to_batches()[0], COLUMNS),
    "pandas": (lambda: table().to_pandas().set_axis(range(COUNT, 0, -1)), COLUMNS),
    "pandas with matrices": (lambda: pd.DataFrame({"image": list(PIXELS)}), {"image": PIXELS}),
    "TensorDataset": (tensors, PAIRS),
    "Subset": (
        lambda: torch.utils.data.Subset(tensors(), [5, 3, 1]),
        {"input": X[5::-2], "target": LABEL[5::-2]},
    ),
    "torch Dataset": (lambda: torch.utils.data.ConcatDataset([tensors()]), PAIRS),
    "Grain": (lambda: grain.MapDataset.source(ROWS), COLUMNS),
}


def dtypes(tree):
    return {
        key: dtypes(each) if isinstance(each, dict) else each.dtype for key, each in tree.items()
    }


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_gives_its_rows_in_their_dtype(kind):
    make, expected = KINDS[kind]
    source = as_source(make())
    assert_same(every_row(source), expected)
    assert dtypes(every_row(source)) == dtypes(expected)
    assert_good_source(source)
    batches = list(loader(make(), 2, seed=0))
    assert_same(batches, list(loader(expected, 2, seed=0)))
    assert_same(list(loader(make(), 2, seed=0, transform=lambda row, _: row, threads=2)), batches)


def test_columns_choose_keys_or_name_items():
    for data in (
        COLUMNS,
        ROWS,
        table(),
        table().to_pandas(),
        datasets.Dataset(table()),
        as_source(ROWS),
    ):
        assert_same(every_row(as_source(data, columns=["label"])), {"label": LABEL})
    for data in (X, LABEL), list(zip(X, LABEL, strict=True)):
        assert_same(every_row(as_source(data, columns=["x", "label"])), COLUMNS)
    assert as_source(["one", "two"], columns=["text"])[1] == {"text": "two"}
    lengths = loader(["one", "three"], 2, transform=lambda text, _: {"n": len(text)})
    assert lengths.at(0)["n"].tolist() == [3, 5]


def test_arrows_types():
    columns = {
        "struct": pa.array([{"a": 1, "b": {"c": [1.5]}}, {"a": 2, "b": {"c": [2.5]}}]),
        "category": pa.array(["x", "y"]).dictionary_encode(),
        "matrix": pa.array([[[1, 2]], [[3, 4]]], pa.list_(pa.list_(pa.uint8(), 2))),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(PIXELS[:2]),
        "half": pa.array(np.array([1, 2], np.float16)),
        "flags": pa.array([[True], [False]], pa.large_list(pa.bool_())),
        "score": pa.array([None, 0.5], pa.float32()),
        "raw": pa.array([b"\0", None]),
        "when": pa.array(np.array([0, 1], "M8[s]")),
    }
    expected = {
        "struct": {"a": np.array([2, 1]), "b": {"c": np.array([[2.5], [1.5]])}},
        "category": np.array(["y", "x"], object),
        "matrix": np.array([[[3, 4]], [[1, 2]]], np.uint8),
        "tensor": PIXELS[1::-1],
        "half": np.array([2, 1], np.float16),
        "flags": np.array([[False], [True]]),
        "score": np.array([0.5, np.nan], np.float32),
        "raw": np.array([None, b"\0"], object),
        "when": np.array([1, 0], "M8[s]"),
    }
    rows = as_source(pa.table(columns)).read([1, 0])
    assert_same(rows, expected)
    assert dtypes(rows) == dtypes(expected)


@given(sizes=st.lists(st.integers(0, 9), min_size=1).filter(any), data=st.data())
def test_any_rows_of_any_chunks(sizes, data):
    whole = pa.table({"n": range(sum(sizes)), "ids": [[n, -n] for n in range(sum(sizes))]})
    chunked = pa.concat_tables(whole.slice(sum(sizes[:i]), size) for i, size in enumerate(sizes))
    indices = data.draw(st.lists(st.integers(0, sum(sizes) - 1), min_size=1))
    assert_same(as_source(chunked).read(indices), whole.take(indices).to_pydict())


def test_a_dataset_with_its_own_transform_is_read_through_it_a_batch_at_a_time():
    sizes = []

    def doubled(batch):
        sizes.append(len(batch["label"]))
        return {"label": [2 * each for each in batch["label"]]}

    assert loader(datasets.Dataset(table()).with_transform(doubled), 4).at(1)["label"].tolist() == [
        8,
        10,
        12,
        14,
    ]
    assert sizes == [4]


def test_torchs_narrow_floats_and_tensors_with_gradients():
    half = torch.full((3, 2), 1.5, dtype=torch.bfloat16, requires_grad=True)
    for data in {"x": half}, [{"x": each} for each in half], [{"x": list(each)} for each in half]:
        values = every_row(as_source(data))["x"]
        assert (values.dtype, values.tolist()) == (ml_dtypes.bfloat16, [[1.5, 1.5]] * 3)


def test_whole_numbers_among_floats_keep_the_dtype_and_nulls_among_ints_are_refused():
    batches = list(loader([{"x": 0.5}, {"x": 1}, {"x": 2}, {"x": 3}], 2))
    assert [batch["x"].dtype for batch in batches] == [np.float64] * 2
    dataset = datasets.Dataset.from_dict({"n": [0, 1, 2, None]}).with_format("numpy")
    for data in dataset, pd.DataFrame({"n": pd.array([0, 1, 2, None], "Int64")}):
        with pytest.raises(DataError, match="In row 3: 'n' is null"):
            list(loader(data, 2))


def test_a_mapped_array_pickles_by_its_path(tmp_path):
    np.save(tmp_path / "a.npy", values := np.arange(30_000).reshape(-1, 3))
    pickled = pickle.dumps(source := as_source({"x": np.load(tmp_path / "a.npy", "r")}))
    assert len(pickled) < 2000
    assert_same(pickle.loads(pickled).read([7, 5]), {"x": values[[7, 5]]})
    assert pickle.loads(pickled).fingerprint == source.fingerprint


def test_grains_random_map_differs_by_epoch_as_it_does_in_grain_or_warns():
    rows = grain.MapDataset.range(4).seed(0).random_map(lambda i, rng: {"n": rng.integers(10**6)})
    found = np.concatenate([batch["n"] for batch in loader(rows, 3, epochs=3)])
    assert found.tolist() == [rows.repeat(3)[i]["n"] for i in range(12)]
    mixture = jaxdata.mix({"a": rows}, {"a": 1}, size=12)
    assert sorted(every_row(mixture)["n"]) == sorted(found)
    with pytest.warns(DataWarning, match="random_map.*transform"):
        loader(rows.shuffle(), 3, epochs=3)


@pytest.mark.parametrize(
    "data", [COLUMNS, table(), datasets.Dataset(table())], ids=["dict", "table", "Dataset"]
)
def test_the_same_values_have_the_same_fingerprint_and_others_another(data):
    other = {"x": X, "label": LABEL[::-1].copy()}
    other = {dict: other, pa.Table: table(other)}.get(type(data), datasets.Dataset(table(other)))
    assert as_source(pickle.loads(pickle.dumps(data))).fingerprint == as_source(data).fingerprint
    assert as_source(other).fingerprint != as_source(data).fingerprint


def released_kinds():
    """What the first release could load. tests/data has the fingerprints that it gave."""
    plain = {
        "x": [[n / 4, 1.0] for n in range(20)],
        "n": list(range(20)),
        "text": list("abcde" * 4),
    }
    dataset = datasets.Dataset.from_dict(plain)
    return {
        "list": dataset.to_list(),
        "Dataset": dataset.cast_column("n", datasets.Value("int32")),
        "numpy Dataset": dataset.with_format("numpy", ["x", "n"]),
        "selected Dataset": dataset.select([5, 3, 9]),
        "images": datasets.Dataset.from_dict(
            {"image": [Image.new("L", (2, 3), n) for n in range(9)]}
        ),
        "Grain": grain.MapDataset.range(9).map(lambda n: {"n": n, "raw": b"a\0"}),
    }


def test_states_that_the_first_release_saved_on_users_objects_still_fit():
    found = {name: as_source(data).fingerprint for name, data in released_kinds().items()}
    assert found == json.loads((DATA / "object_fingerprints_v1.json").read_text())


def test_a_stream_is_refused_with_the_line_that_stores_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    streams = (
        iter(ROWS),
        datasets.Dataset(table()).to_iterable_dataset(),
        grain.MapDataset.source(ROWS).to_iter_dataset(),
    )
    for stream in streams:
        with pytest.raises(DataError, match="is a stream") as error:
            loader(stream, 2)
        eval(str(error.value).splitlines()[1], {"datasets": datasets, "stream": stream})
        assert_same(every_row(as_source("rows")), COLUMNS)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ({"a": [1, 2], "b": [1]}, {}, "differ in their numbers of rows: {'a': 2, 'b': 1}"),
        ({"a": [1], "b": 7}, {}, "'b' is a single int"),
        ({}, {}, "no columns"),
        ((X, X, X), {}, "A tuple has 3 items"),
        (COLUMNS, {"size": 8}, "size and mode are for encoded images"),
        (COLUMNS, {"columns": {"x"}}, "must be a list"),
        (datasets.DatasetDict(test=datasets.Dataset(table())), {}, r"the splits \['test'\]"),
        (7, {}, "not a source"),
    ],
)
def test_what_is_no_source(data, options, message):
    with pytest.raises(DataError, match=message):
        as_source(data, **options)


def test_a_column_that_arrow_refuses_leaves_the_others_as_they_are():
    frame = pd.DataFrame({"n": pd.array([2**53 + 1, None], "Int64"), "zip": [10115, "SW1"]})
    (batch,) = loader(frame, 2, transform=lambda row, _: {"n": row["n"] or -1})
    assert batch["n"].tolist() == [2**53 + 1, -1]


def test_a_series_is_read_by_place():
    source = as_source(pd.Series([10, 11, 12]).iloc[::-1], columns=["x"])
    assert source.read(range(3))["x"].tolist() == [12, 11, 10]


@pytest.mark.parametrize("value", [lambda n: n, lambda n: [n]])
def test_tables_of_several_widths_mix(value):
    narrow = pa.array([value(7)], pa.int8() if value(7) == 7 else pa.list_(pa.int8()))
    parts = {"a": pa.table({"n": narrow}), "b": pa.table({"n": [value(2**40)]})}
    batches = list(loader(jaxdata.mix(parts, {"a": 1, "b": 1}, size=2), 1))
    assert [(each["n"].item(), each["n"].dtype) for each in batches] == [(7, "i8"), (2**40, "i8")]
