"""Zoos as researchers keep them: a folder for each run, and a table of results."""

import itertools
import pickle
import random

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import jaxdata
from jaxdata import DataError, DataWarning, checkpoints, weights
from tests.helpers import assert_good_source, every_row

RATES, EPOCHS = ("0.01", "0.001", "0.0001"), (1, 2, 10)
ROWS = [
    {"path": f"lr{lr}/epoch_{epoch}.pt", "run": f"r{lr}", "epoch": epoch, "score": at + 0.5}
    for at, (lr, epoch) in enumerate(itertools.product(RATES, EPOCHS))
]
TOKENIZER = weights.fit([{"w": np.arange(8.0)}], token_size=2)


@pytest.fixture
def runs(tmp_path):
    """Each model's weights are its score."""
    for row in ROWS:
        checkpoints.write({"w": np.full(8, row["score"], "f4")}, tmp_path / row["path"])
    pd.DataFrame(ROWS).to_csv(tmp_path / "results.csv")
    return tmp_path


def scores_in_weights(source):
    return TOKENIZER.decode(every_row(source)["tokens"])["w"][:, 0].round(3).tolist()


def from_text(folder, text, **options):
    (folder / "t.csv").write_text(text)
    return weights.zoo(folder / "t.csv", TOKENIZER, **options)


@pytest.mark.parametrize("form", ["csv", "csv.gz", "parquet", "jsonl", "frame", "index", "arrow"])
def test_labels_are_joined_by_path(runs, monkeypatch, form):
    rows = random.Random(0).sample(ROWS, len(ROWS))
    frame, table = pd.DataFrame(rows), runs / f"t.{form}"
    if "csv" in form:
        frame.to_csv(table)
    elif form == "parquet":
        frame.to_parquet(table)
    elif form == "jsonl":
        frame.to_json(table, orient="records", lines=True)
    else:
        monkeypatch.chdir(runs)
        table = {"frame": frame, "index": frame.set_index("path"), "arrow": pa.table(frame)}[form]
    zoo = weights.zoo(table, TOKENIZER)
    read = every_row(zoo)
    assert zoo.paths == [str(runs / row["path"]) for row in rows]
    assert read["score"].tolist() == scores_in_weights(zoo)
    for key in "run", "epoch":
        assert read[key].tolist() == [row[key] for row in rows]
    assert (read["epoch"].dtype, list(zoo.columns)) == (np.int64, ["run", "epoch", "score"])
    assert weights.fit(table).fingerprint == weights.fit(zoo.paths).fingerprint


def test_a_zoo_with_a_table_is_a_good_source(runs):
    zoo = weights.zoo(runs / "results.csv", TOKENIZER, window=3)
    assert_good_source(zoo)
    *_, last = jaxdata.loader(pickle.loads(pickle.dumps(zoo)), 4)
    assert last["run"].tolist() == ["r0.0001", "r0.0001", "", ""]
    plain = weights.zoo(zoo.paths, TOKENIZER, window=3).fingerprint
    assert weights.zoo(runs / "results.csv", TOKENIZER, window=3, columns=[]).fingerprint == plain
    assert zoo.fingerprint != plain


def test_a_row_may_be_a_whole_run_and_a_table_may_be_in_a_bucket(runs):
    text = "Path,lr\nlr0.001/,0.001\n.\\lr0.01\\*.pt,0.01\n"
    assert scores_in_weights(from_text(runs, text)) == [3.5, 4.5, 5.5, 0.5, 1.5, 2.5]
    fsspec.filesystem("memory").put(str(runs), f"/{runs.name}", recursive=True)
    remote = weights.zoo(f"memory://{runs.name}/t.csv", TOKENIZER)
    assert every_row(remote)["lr"].tolist() == [0.001] * 3 + [0.01] * 3
    assert scores_in_weights(remote) == [3.5, 4.5, 5.5, 0.5, 1.5, 2.5]


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["0,25", "1,500"], [0.25, 1.5]),
        (["1,500.5", "2 000"], [1500.5, 2000.0]),
        (["1E-3", ""], [0.001, np.nan]),
        (["\N{MINUS SIGN}3", "N/A"], [-3.0, np.nan]),
        (["TRUE", "false"], [True, False]),
        (["adam", "none"], ["adam", "none"]),
    ],
)
def test_cells_as_people_write_them(runs, cells, values):
    text = "Results of March\n\npath;x\nlr0.01/epoch_1.pt;{}\n;\nlr0.01/epoch_2.pt;{}\n"
    assert repr(from_text(runs, text.format(*cells)).columns["x"].tolist()) == repr(values)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,x\nlr0.01,1", "no column 'path', but only 'file', 'x'"),
        ("path;x;y\nlr0.01;1.400;0,5", "line 2: 'x' is '1.400', and other numbers have a comma"),
        ("path,x\n", "has no rows"),
        ("path,x\nlr0.01,1\nlr9,2", r"line 3: there is no checkpoint at lr9 \(1 of 2"),
        ("path,x\nlr0.01,1\n,2", "line 3: the path is ''"),
        ("path,x\nlr0.01,1\nlr0.01/epoch_2.pt,2", "line 3: .* is also in .* line 2"),
        ("path,tokens\nlr0.01,1", "column 'tokens', and a zoo has that key"),
        ("path;x\nlr0.01;1,500", "line 2: 'x' is '1,500', where the comma"),
    ],
)
def test_bad_tables(runs, text, message):
    with pytest.raises(DataError, match=message):
        from_text(runs, text)


def test_text_among_numbers_is_named(runs):
    with pytest.warns(DataWarning, match="line 3: 'x' is 'diverged'"):
        from_text(runs, "path,x\nlr0.01,1\nlr0.001,diverged")


def test_lists_become_arrays(runs):
    frame = pd.DataFrame({"path": [runs / "lr0.01", runs / "lr0.001"], "e": [[1, 2], [3, 4]]})
    assert weights.zoo(frame, TOKENIZER)[3]["e"].tolist() == [3, 4]
    frame.at[0, "e"] = [1]
    with pytest.raises(DataError, match="'e' differ in shape"):
        weights.zoo(frame, TOKENIZER)


def test_conditions_by_position_warn_and_follow_what_is_left_out(runs):
    with pytest.warns(DataWarning, match="by position"):
        weights.zoo(runs, TOKENIZER, condition=range(9))
    paths, scores = [runs / row["path"] for row in ROWS], [row["score"] for row in ROWS]
    zoo = weights.zoo(paths, TOKENIZER, condition=scores, leave_out=[runs / "lr0.001", paths[0]])
    assert (
        every_row(zoo)["condition"].tolist() == scores_in_weights(zoo) == scores[1:3] + scores[6:]
    )
    with pytest.raises(DataError, match=r"lr0\.0', which is not in the zoo"):
        weights.zoo(paths, TOKENIZER, leave_out=runs / "lr0.0")


def test_a_state_of_the_order_that_interleaved_runs_can_be_resumed(runs):
    interleaved = [runs / f"lr{lr}/epoch_{e}.pt" for e in EPOCHS for lr in sorted(RATES)]
    state = iter(jaxdata.loader(weights.zoo(interleaved, TOKENIZER), 2)).get_state()
    with pytest.raises(DataError, match="runs_together=False"):
        iter(jaxdata.loader(weights.zoo(f"{runs}/*/*.pt", TOKENIZER), 2)).set_state(state)
    zoo = weights.zoo(f"{runs}/*/*.pt", TOKENIZER, runs_together=False)
    iter(jaxdata.loader(zoo, 2)).set_state(state)
    assert weights.fit(f"{runs}/*/*.pt").fingerprint == weights.fit(interleaved).fingerprint


@pytest.mark.parametrize("where", ["results.csv", "*/*.pt"])
def test_splitting_by_keys_reads_no_weights(runs, where):
    zoo = weights.zoo(f"{runs}/{where}", TOKENIZER, window=1)
    for path in zoo.paths:
        open(path, "w").close()
    ids = np.repeat(np.arange(9), 4)
    views = zoo, jaxdata.attach(zoo, id=ids), jaxdata.as_source(zoo, columns=["tokens"])
    for view, (key, size) in itertools.product(views, [("run", 12), ("checkpoint_id", 4)]):
        train, held = jaxdata.split(view, size, groups=key)
        own, others = (part.parent_indices(np.arange(len(part))) // size for part in (held, train))
        assert len(own) == size
        assert not set(own) & set(others)
    assert len(jaxdata.split(views[1], 8, groups="id")[1]) == 8


def test_a_split_through_a_checkpoint_or_a_run_warns(runs):
    windows = weights.zoo(runs, TOKENIZER, window=1)
    for view in windows, jaxdata.select(jaxdata.attach(windows, a=range(36)), range(4, 30)):
        with pytest.warns(DataWarning, match="1 of the 1 checkpoints .* groups='run'"):
            jaxdata.split(view, 1)
    with pytest.warns(DataWarning, match="9 of the 9 checkpoints"):
        jaxdata.split(windows, 0.25, groups=np.arange(36) % 4)
    whole = weights.zoo(runs, TOKENIZER)
    with pytest.warns(DataWarning, match="1 of the 1 runs"):
        jaxdata.split(whole, 1)
    jaxdata.split(jaxdata.select(whole, [0, 3, 6]), 1)
    jaxdata.split(weights.zoo(runs / "lr0.01", TOKENIZER), 1)
    with pytest.warns(DataWarning, match="groups='checkpoint_id'"):
        jaxdata.split(weights.zoo([{"w": np.ones(8)}] * 2, TOKENIZER, window=1), 1)


@pytest.mark.parametrize(
    "names",
    [
        ["{}/checkpoint-5/model.safetensors", "{}/checkpoint-10", "{}/model.safetensors"],
        ["{}/checkpoints/epoch=1-val_f1=0.3.ckpt", "{}/checkpoints/last-v1.ckpt"],
        ["{}_epoch1_acc0.5.pt", "{}_epoch2_acc0.75.pt", "{}_best.pt"],
        ["epoch1_{}.pt", "epoch2_{}.pt"],
        ["{}/100/default", "{}/200/default"],
    ],
)
def test_runs_are_told_from_paths(names):
    paths = [f"/zoo/{name.format(run)}" for name in names for run in ("lr0.1", "lr0.01")]
    assert weights.zoo(paths, TOKENIZER).runs.tolist() == [0, 1] * len(names)
    assert weights.zoo(paths[:2], TOKENIZER).runs is None


def test_from_name_reads_folders_too():
    read = weights.from_name("lr", "seed", "epoch")
    assert read("lr0.01_seed4/epoch=3-step=100.ckpt").tolist() == [0.01, 4, 3]
