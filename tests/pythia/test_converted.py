"""What `convert` writes is measured just as the run that it came from."""

import json
import shutil

import numpy as np
import pytest

from jaxdata import DataError, checkpoints, pythia
from tests.helpers import DATA

RNG = np.random.default_rng(0)
MAPS = RNG.standard_normal((2, 4, 3, 3, 5), np.float32)
GRADIENTS = {step: RNG.standard_normal((2, 2), np.float32) for step in (0, 1, 10, 11)}


@pytest.fixture
def run(tmp_path):
    with pythia.Recorder(tmp_path / "run", steps=[0, 10], num_gradient_steps=2) as recorder:
        for step, gradient in GRADIENTS.items():
            own = {"a": MAPS[step // 10], "a.b": -MAPS[0]}
            recorder.record(step, {"w": np.ones(2)}, {"w": gradient}, activations=own)
    return pythia.run(tmp_path / "run")


def assert_measured_alike(metric, run, folder, **options):
    expected, actual = pythia.analyze(metric, run), pythia.analyze(metric, folder, **options)
    assert (actual.title.split()[0], actual.names) == (expected.title.split()[0], expected.names)
    np.testing.assert_array_equal(actual.values, expected.values)


def test_kind_and_layout_are_read_back(run, tmp_path, command):
    for kind, metric in ("activations", "debiased_cka"), ("gradients", "gradient_similarity"):
        run.of(kind).convert(folder := tmp_path / kind)
        assert_measured_alike(metric, run, folder)
        assert_measured_alike("norm", run.of(kind), folder)
        assert json.loads(command("pythia", "show", folder, "--json")[1])["kind"] == kind
        with pytest.raises(DataError, match=f"has no weights. It holds only {kind}"):
            pythia.analyze(metric.replace("gradient_similarity", "norm"), folder, kind="weights")
    assert pythia.run(folder).gradient_steps(10) == [10, 11]
    with pytest.raises(DataError, match="distance is not a measure of gradients"):
        pythia.analyze("distance", folder)
    run.of(steps=10).convert(folder, overwrite=True)
    with pytest.raises(DataError, match="10 holds weights, but the run is read as gradients"):
        pythia.run(folder)


def test_the_user_says_what_files_without_a_note_hold(run, tmp_path, command):
    for step in 0, 10:  # As the first release converted them, with channels first.
        maps = np.moveaxis(MAPS, -1, 2)
        checkpoints.write({"a._output": maps[step // 10], "a.b": -maps[0]}, tmp_path / f"a/{step}")
        both = {f"{each}.w": GRADIENTS[each] for each in (step, step + 1)}
        checkpoints.write(both, tmp_path / f"g/{step}")
    with pytest.raises(DataError, match="say so with holds"):
        pythia.analyze("cka", tmp_path / "a")
    assert_measured_alike("debiased_cka", run, tmp_path / "a", holds="activations")
    assert_measured_alike("gradient_similarity", run, tmp_path / "g", holds="gradients")
    arguments = "pythia", "analyze", "gradient_similarity", tmp_path / "g", "--holds", "gradients"
    assert command(*arguments)[1] == pythia.analyze("gradient_similarity", run).to_csv()
    with pytest.raises(DataError, match="Give kind instead of holds"):
        pythia.run(tmp_path / "run", holds="gradients")


def test_version_1_opens(tmp_path):
    run = pythia.run(shutil.copytree(DATA / "converted_run_v1", tmp_path / "run"))
    assert (run.kind, run.get(2, "w", 2).tolist()) == ("gradients", [2, 2])
    text = (path := tmp_path / "run/2/_METADATA").read_text()
    for old, new, message in [
        ('"run": {"version": 1', '"run": {"version": 2', "format version 2"),
        ('"gradients"', '"losses"', "damaged"),
    ]:
        path.write_text(text.replace(old, new))
        with pytest.raises(DataError, match=message):
            pythia.run(tmp_path / "run")
