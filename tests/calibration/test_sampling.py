import csv
import gzip
import json
import re
import socket

import datasets
import numpy as np
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from jaxdata import DataError, DataWarning
from jaxdata._text.records.opening import open_records
from jaxdata.calibration import build
from tests import fake_hub
from tests.helpers import every_row, run_python
from tests.sizes import shrink
from tests.tiny_tokenizer import tiny_tokenizer

TOKENIZER = tiny_tokenizer()
TEXTS = [f"{number} é" + " cat" * (number % 7) for number in range(3000)]
JSONL = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    shrink(monkeypatch, line_block=1000, line_stretch=100)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)


def drawn(data, count=200, **options):
    rows = build(data, TOKENIZER, num_samples=count, length=6, strategy="documents", **options)
    return [int(re.match(r"\d+", TOKENIZER.decode(row))[0]) for row in every_row(rows)["input_ids"]]


def write_shards(folder, count=6):
    folder.mkdir(parents=True, exist_ok=True)
    for number, lines in enumerate(np.array_split(JSONL.splitlines(True), count)):
        (folder / f"train-{number}.jsonl").write_text("".join(lines))
    return sorted(map(str, folder.iterdir()))


def stream_of(folder):
    files, cache = write_shards(folder / "shards"), str(folder / "cache")
    return datasets.load_dataset(
        "json", data_files=files, split="train", streaming=True, cache_dir=cache
    )


def test_a_seed_draws_each_record_once_from_the_whole_length():
    assert sorted(drawn(TEXTS, 3000)) == list(range(3000))
    assert np.histogram(drawn(TEXTS), 4, (0, 3000))[0].min() > 30
    assert drawn(TEXTS, 50, limit=50) == drawn(TEXTS)[:50]


@pytest.mark.parametrize("strategy", ["concat", "windows"])
def test_the_sample_depends_on_the_records_and_not_on_their_form(tmp_path, strategy):
    contents = {
        "a.jsonl": JSONL.encode(),
        "windows.jsonl": ("\ufeff" + JSONL.replace("\n", "\r\n\r\n").rstrip()).encode(),
        "joined.jsonl": JSONL.replace("\n", "", 1).encode(),
        "spaced.jsonl": JSONL.replace("\n", " \t", 1).encode(),
        "a.jsonl.gz": gzip.compress(JSONL.encode()),
        "a.jsonl.zst": zstandard.compress(JSONL.encode()),
        "a.json": json.dumps([{"text": text} for text in TEXTS], indent=1).encode(),
        "a.txt": "\n \u3000\n".join(TEXTS).encode(),
        "mac.txt": "\r".join(TEXTS).encode(),
        "wide.txt": "\n".join(TEXTS).encode("utf-16"),
    }
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    with open(tmp_path / "a.csv", "w", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows([["text"], *zip(TEXTS)])
    table = datasets.Dataset.from_dict({"text": TEXTS})
    table.to_parquet(tmp_path / "a.parquet", batch_size=1100)
    forms = [*tmp_path.iterdir(), write_shards(tmp_path / "shards"), table, table["text"]]
    forms += [datasets.DatasetDict(train=table), np.array(TEXTS)]
    options = {"num_samples": 60, "length": 3, "strategy": strategy}
    expected = build(TEXTS, TOKENIZER, **options).checksum
    assert [form for form in forms if build(form, TOKENIZER, **options).checksum != expected] == []


@pytest.mark.parametrize("form", [list, iter])
def test_limited_windows_come_from_the_whole_length(form):
    rows = build(form(TEXTS), TOKENIZER, num_samples=50, length=20, strategy="windows", limit=600)
    texts = map(TOKENIZER.decode, every_row(rows)["input_ids"])
    numbers = [int(number) for text in texts for number in re.findall(r"\n(\d+) ", text)]
    assert np.histogram(numbers, 3, (0, 3000))[0].min() > 0
    with pytest.raises(DataError, match="limit allows 2 documents"):
        build(form(TEXTS), TOKENIZER, length=99, strategy="windows", limit=2)


@pytest.mark.parametrize("seed", range(3))
def test_one_huge_document_leaves_room_for_windows(seed):
    texts = ["cat " * 500_000, *["cat"] * 999]
    assert (
        len(build(texts, TOKENIZER, num_samples=1, length=20, strategy="windows", seed=seed)) == 1
    )


@given(
    pieces=st.lists(
        st.sampled_from(
            ['{"a": 1}', '{"a": "}{"}', "\n", "\r\n", "\r", " ", "\xa0", "\ufeff", "你"]
        )
    ),
    suffix=st.sampled_from([".txt", ".jsonl"]),
)
def test_picking_agrees_with_reading(tmp_path_factory, pieces, suffix):
    path = tmp_path_factory.mktemp("lines") / f"a{suffix}"
    path.write_bytes("".join(pieces).encode())
    try:
        expected = [record[:3] for record in open_records(path).read()]
    except DataError:
        return
    records = open_records(path)
    assert records.count == len(expected)
    assert [record[:3] for record in records.pick(np.arange(0, len(expected), 2))] == expected[::2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (JSONL[:-9].encode(), "line 3000: this is not valid JSON"),
        (JSONL.replace('"text": "2999', '"text" "2999').encode(), "line 3000: this is not valid"),
        (JSONL.encode().replace(b'"2999', b'"\xe9'), "line 3000: this is not utf-8"),
        (gzip.compress(JSONL.encode())[:-99], "is cut or damaged"),
    ],
    ids=["cut", "no colon", "cp1252", "cut gzip"],
)
def test_damage_names_its_line(tmp_path, content, message):
    (path := tmp_path / ("a.jsonl.gz" if "damaged" in message else "a.jsonl")).write_bytes(content)
    with pytest.raises(DataError, match=message):
        drawn(path, 3000)


def test_a_stream_is_drawn_from_across_its_shards(tmp_path, monkeypatch):
    shrink(monkeypatch, pool_characters=6 * 100 * 140)
    stream = stream_of(tmp_path)
    numbers = np.array(drawn(stream))
    assert np.bincount(numbers // 500).min() > 15
    assert (numbers % 500).max() < 110
    assert sorted(drawn(stream, 3000)) == sorted(drawn(iter(TEXTS), 3000)) == list(range(3000))
    assert drawn(stream, seed=None) == list(range(200))
    assert sorted(drawn(stream.skip(2800))) == list(range(2800, 3000))
    assert sorted(drawn(stream.take(200))) == list(range(200))
    later = stream.filter(lambda _, index: index >= 2800, with_indices=True).map(dict)
    assert sorted(drawn(later)) == list(range(2800, 3000))
    assert len(build(stream, TOKENIZER, num_samples=9, length=30, strategy="windows")) == 9


def test_a_stream_whose_steps_are_hidden_is_read_whole_with_a_warning(tmp_path, monkeypatch):
    steps = datasets.iterable_dataset
    monkeypatch.setattr(
        steps, "SkipExamplesIterable", type("Renamed", (steps.SkipExamplesIterable,), {})
    )
    with pytest.warns(DataWarning, match="read as one shard"):
        assert sorted(drawn(stream_of(tmp_path).skip(2800))) == list(range(2800, 3000))


HUB_PROGRAM = """
import json, os, sys, datasets, jaxdata
from tests.tiny_tokenizer import tiny_tokenizer
datasets.config.USE_PARQUET_EXPORT = False  # That is another server's.
os.chdir(os.environ["HF_HOME"])
os.mkdir("someone")  # A folder of the owner's name does not hide the hub.
for name in sys.argv[1:]:
    try:
        rows = jaxdata.calibration.build(name, tiny_tokenizer(), num_samples=9, length=8)
        again = jaxdata.calibration.rebuild(rows.recipe, tokenizer=tiny_tokenizer())
        print(json.dumps([rows.recipe["data"][0]["options"], rows.checksum, again.checksum]))
    except jaxdata.DataError as error:
        print(json.dumps(str(error)))
"""


@pytest.mark.slow
def test_hub_ids_through_the_real_client(tmp_path):
    for name in "texts", "gated":
        write_shards(tmp_path / "hub/someone" / name)
    with fake_hub.serving_hub(tmp_path / "hub") as server:
        names = "someone/texts", "someone/gated", "someone/missing"
        printed = run_python(HUB_PROGRAM, *names, **fake_hub.environment(server, tmp_path)).stdout
    found, gated, missing = map(json.loads, printed.splitlines())
    checksum = build(stream_of(tmp_path), TOKENIZER, num_samples=9, length=8).checksum
    assert found == [{"revision": fake_hub.COMMIT}, checksum, checksum]
    assert re.search("(?s)gated.*hf auth login", gated)
    assert "has no data set someone/missing" in missing


@pytest.mark.slow
def test_an_unreachable_hub_says_what_to_do(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        server = type("Server", (), {"url": f"http://127.0.0.1:{closed.getsockname()[1]}"})
        result = run_python(HUB_PROGRAM, "wikitext", **fake_hub.environment(server, tmp_path))
    assert re.search("Salesforce/wikitext.*cannot be reached.*local files", result.stdout)
