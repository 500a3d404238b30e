import csv
import dataclasses

import numpy as np
import pytest

from jaxdata import DataError, pythia
from tests.pythia.runs import DENSE, STEPS, write_run

pytest.importorskip("matplotlib")


def test_names_stay_text(tmp_path):
    names = ["=1+1", 'a,"b"\n\x1b[0m', r"0.$\frac$"]
    table = pythia.Table("$x^^$", "cka", names, [0, 1], np.ones((3, 2)))
    for suffix in "csv", "png":
        table.save(tmp_path / f"a.{suffix}")
    with open(tmp_path / "a.csv", newline="") as stream:
        assert [row["layer_name"] for row in csv.DictReader(stream)][:3] == ["'=1+1", *names[1:]]


def test_the_plot_has_log_steps_and_a_line_for_each_layer(tmp_path):
    table = pythia.analyze("norm", "mine", root=write_run(tmp_path, "mine", [0, 10, 200]))
    panels = table.plot().axes
    assert [(axes.get_xscale(), len(axes.lines)) for axes in panels] == [("symlog", 2)] * 3
    assert panels[1].get_title() == "attention.dense"
    assert (
        panels[1].lines[1].get_ydata().tolist() == table.values[table.names.index(DENSE)].tolist()
    )


@pytest.mark.parametrize(
    ("steps", "labels"),
    [
        (STEPS, ["0", "1", "10", "100", "1k", "10k", "100k"]),
        ([133_000, 143_000], ["133k", "143k"]),
        ([512], ["512"]),
    ],
)
def test_any_steps_get_short_labels(steps, labels):
    (axes,) = pythia.Table("", "cka", [DENSE], steps, np.ones((1, len(steps)))).plot().axes
    low, high = axes.get_xlim()
    ticks = [each for each in axes.get_xticklabels() if low <= each.get_position()[0] <= high]
    assert [each.get_text() for each in ticks] == labels


def test_two_stacks_of_layers_get_their_own_panels():
    table = pythia.Table("", "cka", ["encoder.0.mlp", "decoder.0.mlp"], [0], np.ones((2, 1)))
    assert [axes.get_title() for axes in table.plot().axes] == ["encoder.*.mlp", "decoder.*.mlp"]


@pytest.mark.parametrize(
    ("pattern", "title"),
    [
        ("layers.{}", "layers.*"),
        ("{}", "*"),
        ("layers.{}.mlp.dense_4h_to_h", "mlp.dense_4h_to_h"),
        ("Dense_{}", "Dense_*"),
        ("Block_{}.Dense_0.kernel", "Dense_0.kernel"),
        ("fc{}.weight", "weight"),
        ("stage2.blocks.mlp#{}", "stage2.blocks.mlp#*"),
    ],
)
def test_numbered_layers_share_a_panel(pattern, title):
    names = [*map(pattern.format, range(12)), "head"]
    panels = pythia.Table("", "cka", names, [0], np.ones((13, 1))).plot().axes
    assert [(axes.get_title(), len(axes.lines)) for axes in panels] == [(title, 12), ("head", 1)]


def test_runs_side_by_side():
    small = pythia.Table("Weights, small", "norm", ["a.0", "a.1"], [0, 4], np.ones((2, 2)))
    large = pythia.Table("Weights, large", "norm", ["b", "a.0"], [8], np.array([[5.0], [9]]))
    both = pythia.side_by_side([small, large])
    assert both.to_csv().split()[::6] == ["run,checkpoint_step,layer_name,norm", "large,8,a.0,9.0"]
    panels = both.plot().axes
    assert [(each.get_title(), each.get_subplotspec().num1) for each in panels] == [
        ("small: a.*", 0),
        ("large: a.*", 1),
        ("large: b", 3),
    ]
    assert panels[0].get_ylim() == panels[1].get_ylim() != panels[2].get_ylim()
    assert list(pythia.side_by_side([small, small]).tables) == ["small (1)", "small (2)"]
    with pytest.raises(DataError, match="hold cka and norm"):
        pythia.side_by_side({"a": small, "b": dataclasses.replace(small, metric="cka")})


def test_evenly_spaced_steps_get_a_linear_axis():
    for steps, scale in ([1, 100, 200, 300, 350], "linear"), ([0, 1, 2, 4, 8], "symlog"):
        (axes,) = pythia.Table("", "cka", ["a"], steps, np.ones((1, 5))).plot().axes
        assert axes.get_xscale() == scale


def test_a_table_prints_briefly_and_gives_a_layers_row():
    values = np.arange(5000.0).reshape(100, 50)
    table = pythia.Table("Weights", "norm", [f"a{n}" for n in range(100)], [*range(50)], values)
    lines = str(table).splitlines()
    assert (len(lines), lines[-1].split()[::7]) == (22, ["a99", "4999"])
    assert table["a3"].tolist() == values[3].tolist()
    assert ("a3" in table, "b" in table) == (True, False)
    with pytest.raises(DataError, match="no row 'b'. It has: a0"):
        table["b"]
