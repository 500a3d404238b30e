import pickle
import shutil

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import jaxdata
from jaxdata import DataError, DataWarning, pythia
from tests.helpers import assert_good_source, assert_same
from tests.pythia.runs import DENSE, STEPS, gradient_steps, tensors, write_run

LAYERS = list(tensors("weights", 0))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    torch = pytest.importorskip("torch")
    return write_run(tmp_path_factory.mktemp("run"), wrap=torch.from_numpy)


@pytest.fixture
def small(tmp_path):
    return write_run(tmp_path / "run", "mine", [0, 10, 200])


@pytest.mark.parametrize(
    ("kind", "files"),
    [("weights", 27), ("activations", 27), ("gradients", 278), ("gradients_mini", 54)],
)
def test_records_go_by_step_gradient_step_and_layer(root, kind, files):
    source = pythia.metrics(kind, "70m", root=root)
    assert (source.steps, len(source.steps), source.layers) == (STEPS, 27, LAYERS)
    assert len(source) == files * len(LAYERS)
    expected = []
    for step in STEPS:
        own = {"gradients": gradient_steps(step), "gradients_mini": gradient_steps(step)[:2]}
        for g in own.get(kind, [None]):
            extra = {} if g is None else {"gradient_step": g}
            for layer, data in tensors(kind.removesuffix("_mini"), step, g).items():
                expected.append(
                    {"checkpoint_step": step, "layer_name": layer, "data": data} | extra
                )
    assert_same(list(source), expected)


def test_one_layer(small):
    source = pythia.metrics("gradients", "mine", root=small, steps=[200, 10], layers="*.1.*.dense")
    assert_good_source(source)
    expected = [tensors("gradients", s, g)[DENSE] for s in (10, 200) for g in gradient_steps(s)]
    np.testing.assert_array_equal(source.across(DENSE), expected)
    np.testing.assert_array_equal(source.get(200, DENSE, 205), expected[-1])
    np.testing.assert_array_equal(next(iter(jaxdata.loader(source, 5)))["data"], expected[:5])
    chosen = pythia.metrics("gradients", "mine", root=small / "models", gradient_steps=[5, 195])
    assert [chosen.gradient_steps(step) for step in chosen.steps] == [[5], [5], [195]]


def test_mini_files_and_a_files_own_order(small):
    saved = dict(reversed(tensors("mini", 10).items()))
    (small / "models/mine/checkpoint_10/checkpoint_gradients_mini_6.pickle").write_bytes(
        pickle.dumps(saved)
    )
    source = pythia.metrics("gradients_mini", "mine", root=small, steps=10)
    assert [record["layer_name"] for record in source] == LAYERS + LAYERS[::-1]
    np.testing.assert_array_equal(source.get(10, DENSE, 6), saved[DENSE])
    full = pythia.metrics("gradients", "mine", root=small).get(10, DENSE, 6)
    np.testing.assert_array_equal(full, tensors("gradients", 10, 6)[DENSE])


def test_the_fingerprint_follows_content(small, tmp_path):
    copy = shutil.copytree(small, tmp_path / "copy")
    expected = pythia.metrics("weights", "mine", root=small).fingerprint
    assert pythia.metrics("weights", "mine", root=copy).fingerprint == expected
    path = copy / "models/mine/checkpoint_10/checkpoint_weights.pickle"
    path.write_bytes(pickle.dumps(tensors("other", 10)))
    assert pythia.metrics("weights", "mine", root=copy).fingerprint != expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": [0, 7]}, "no weights at step 7. Choose among: 0, 200"),
        ({"steps": 10}, "no weights at step 10. Choose among: 0, 200"),
        ({"steps": []}, "steps is empty"),
        ({"steps": "0"}, "whole number"),
        ({"steps": [[0], [1, 2]]}, "whole number"),
        ({"layers": 3}, "layers must be a glob"),
        ({"layers": []}, "layers is empty"),
        ({"revision": 3}, "revision must name"),
        (
            {"kind": "gradients", "steps": [0, 200], "gradient_steps": 1},
            "none of these gradient steps at step 200",
        ),
        ({"size": "70m"}, "no size '70m'. Choose among: mine"),
        ({"kind": "biases"}, "must be one of"),
        ({"layers": "dense"}, "no layer that matches 'dense'. It has: gpt_neox"),
        ({"gradient_steps": 3}, "weights have no gradient steps"),
        (
            {"kind": "gradients", "steps": 0, "gradient_steps": 9},
            "gradient step 9 .* 0, 1, 2, 3, 4, 5",
        ),
        ({"root": "./missing"}, "is no folder"),
        ({"revision": "v1"}, "revision is for the hub"),
    ],
)
def test_what_is_missing_lists_what_is_there(small, options, message):
    (small / "models/mine/checkpoint_10/checkpoint_weights.pickle").unlink()
    with pytest.raises(DataError, match=message):
        pythia.metrics(**{"kind": "weights", "size": "mine", "root": small} | options)


def test_reads_that_cannot_work(small):
    path = small / "models/mine/checkpoint_200/checkpoint_gradients_205.pickle"
    path.write_bytes(pickle.dumps(tensors("deeper", 0, depth=3)))
    source = pythia.metrics("gradients", "mine", root=small)
    cases = {
        "A batch needs one shape": lambda: source.read([0, 1]),
        "no gradient_step=None at step 0": lambda: source.get(0, DENSE),
        "no step 3. Choose among: 0, 10, 200": lambda: source.get(3, DENSE, 0),
        "no layer 'x'": lambda: source.get(0, "x", 0),
        "205.pickle and the first step's file do not both have": lambda: source[-1],
    }
    for message, read in cases.items():
        with pytest.raises(DataError, match=message):
            read()


def test_a_records_own_values_choose_it_again(small):
    source = pythia.metrics("gradients", "mine", root=small)
    record = source[-1]
    last, layer, g = record["checkpoint_step"], record["layer_name"], record["gradient_step"]
    for step in last, jax.numpy.asarray(last):
        np.testing.assert_array_equal(source.get(step, layer, g), record["data"])
        assert source.gradient_steps(step)[-1] == g
    np.testing.assert_array_equal(source.across(layer)[-1], record["data"])
    chosen = {"steps": {"last": step}.values(), "layers": np.array(LAYERS[:2])}
    assert len(pythia.metrics("weights", "mine", root=small, **chosen)) == 2
    for arguments in ([0], DENSE, 0), (0, [DENSE], 0):
        with pytest.raises(DataError, match="no (step|layer)"):
            source.get(*arguments)


def test_layers_that_only_a_later_file_has_are_not_lost(small, tmp_path):
    path = small / "models/mine/checkpoint_200/checkpoint_weights.pickle"
    path.write_bytes(pickle.dumps(tensors("deeper", 0, depth=3)))
    for read in (
        lambda: pythia.analyze("norm", "mine", root=small),
        lambda: pythia.analyze("norm", "mine", root=small, ov=True, num_heads=2),
        lambda: pythia.metrics("weights", "mine", root=small).convert(tmp_path / "out"),
    ):
        with pytest.raises(DataError, match="do not both have 'gpt_neox.layers.2"):
            read()
    assert not (tmp_path / "out").exists()
    assert len(list(pythia.metrics("weights", "mine", root=small, layers=DENSE))) == 3


@pytest.mark.parametrize("on_disk", [False, True])
def test_to_dataset(small, tmp_path, on_disk):
    source = pythia.metrics("gradients_mini", "mine", root=small)
    dataset = source.to_dataset(tmp_path / "a.arrow" if on_disk else None)
    assert_same(list(dataset), list(source))
    assert len(dataset.filter(lambda record: record["checkpoint_step"] == 200)) == 12
    assert pythia.evals("mine", root=small).to_dataset()[0] == {
        "checkpoint_step": 0,
        "loss": 9,
        "ppl": 0.5,
    }


def test_evals(root, small):
    source = pythia.evals("70m", root=root)
    assert_good_source(source)
    assert_same(
        list(source), [{"checkpoint_step": s, "loss": 9 / (s + 1), "ppl": s + 0.5} for s in STEPS]
    )
    path = small / "models/mine/checkpoint_10/evals.json"
    path.write_text('{"loss": 1, "ppl": Infinity, "note": "late", "acc": 0.5}\r\n', "utf-8-sig")
    source = pythia.evals("mine", root=small)
    assert source.read([0, 1])["note"].tolist() == [None, "late"]
    with pytest.warns(DataWarning, match="'note' is 'late' at step 10"):
        assert source.table().to_csv().splitlines()[:3] == [
            "checkpoint_step,loss,ppl,acc", "0,9.0,0.5,nan", "10,1.0,inf,0.5"
        ]  # fmt: skip
    path.write_text('{"loss": "n/a"}')
    source = pythia.evals("mine", root=small)
    with pytest.warns(DataWarning, match="'loss' is 'n/a' at step 10"):
        np.testing.assert_array_equal(source.table().values[0], [9, np.nan, 9 / 201])
    with pytest.raises(DataError, match="'loss' in the evals of mine does not fit a column"):
        source.to_dataset()
    with pytest.raises(DataError, match="no numbers: 'loss' is 'n/a'"):
        pythia.evals("mine", root=small, steps=10).table()
    for text in "{", "[1]", "[" * 100_000:
        path.write_text(text)
        with pytest.raises(DataError, match="checkpoint_10/evals.json is (cut, )?damaged"):
            pythia.evals("mine", root=small)


def test_convert_gives_stock_orbax_a_checkpoint_a_step(small, tmp_path, command):
    arguments = "pythia", "convert", "gradients_mini", "mine", tmp_path / "out", "--root", small
    assert command(*arguments, "--steps", "0,200")[0] == 0
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["0", "200"]
    tree = ocp.StandardCheckpointer().restore(tmp_path / "out/200")
    actual = tree["196"]["gpt_neox"]["layers"]["1"]["attention"]["dense"]
    np.testing.assert_array_equal(actual, tensors("gradients", 200, 196)[DENSE])
    assert "out/200 exists" in command(*arguments, "--steps", "10,200")[2]
    assert not (tmp_path / "out/10").exists()
    seen = []
    source = pythia.metrics("weights", "mine", root=small)
    source.convert(tmp_path / "out", overwrite=True, progress=lambda *both: seen.append(both))
    assert_same(jaxdata.checkpoints.read(tmp_path / "out/10"), tensors("weights", 10))
    assert seen[-1] == (3 * 2 * 8 * 16 * 4,) * 2


def test_a_dataset_does_not_replace_a_file_unasked(tmp_path):
    write_run(tmp_path / "run", steps=[0], gradients=False)
    source = pythia.metrics("weights", "70m", root=tmp_path / "run", layers=DENSE)
    (path := tmp_path / "mine").write_text("Notes.")
    with pytest.raises(DataError, match="mine exists.*overwrite=True"):
        source.to_dataset(path)
    assert path.read_text() == "Notes."
    assert source.to_dataset(path, overwrite=True)["layer_name"] == [DENSE]
