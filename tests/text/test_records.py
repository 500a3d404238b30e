import bz2
import csv
import gzip
import io
import json
import lzma
import tracemalloc

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from jaxdata import DataError
from jaxdata._text.records.opening import open_records
from jaxdata.errors import DataWarning
from tests.sizes import shrink

LINES = ["plain", 'a, b; "c"', " naïve 日本語 🙂 ", "not\u2028a break\x0c", "007", "None"]
TEXTS = [*LINES, "two\n\nlines"]
ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]


def texts_of(data, **options):
    return [record.text("text") for record in open_records(data, **options).read()]


def jsonl(rows=ROWS):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def table(delimiter, rows=ROWS):
    out = io.StringIO()
    writer = csv.DictWriter(out, list(rows[0]), delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue()


def saved(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


CLEAN = {
    "a.txt": "\n".join(LINES) + "\n",
    "a.jsonl": jsonl(),
    "lines.json": jsonl(),
    "array.json": json.dumps(ROWS, indent=2) + "\n",
    "strings.json": json.dumps(TEXTS),
    "a.CSV": table(","),
    "semicolons.csv": table(";"),
    "a.tsv": table("\t"),
}
SAVINGS = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: f"\n \n{text}\n\n".encode(),
    "no last newline": lambda text: text.removesuffix("\n").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 with no mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
}
PACKERS = {
    ".gz": gzip.compress,
    ".zst": zstandard.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
}


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("name", CLEAN)
def test_files_as_people_save_them(tmp_path, name, saving):
    path = saved(tmp_path, name, SAVINGS[saving](CLEAN[name]))
    assert texts_of(path) == (LINES if name == "a.txt" else TEXTS)


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "array.json", "a.CSV"])
def test_joined_files(tmp_path, name):
    path = saved(tmp_path, name, CLEAN[name].encode("utf-8-sig") * 2)
    assert texts_of(path) == (LINES if name == "a.txt" else TEXTS) * 2


@pytest.mark.parametrize("suffix", PACKERS)
def test_compression(tmp_path, suffix):
    packed, name = PACKERS[suffix](jsonl().encode()), "a.jsonl" + suffix
    assert texts_of(saved(tmp_path, name, packed * 2)) == TEXTS * 2
    for cut in range(1, len(packed)):
        with pytest.raises(DataError, match=f"{name} is cut or damaged"):
            texts_of(saved(tmp_path, name, packed[:cut]))
    with pytest.raises(DataError, match=f"{name} is cut or damaged"):
        texts_of(saved(tmp_path, name, packed + packed[:-9]))
    with pytest.raises(DataError, match="not compressed as its suffix says"):
        texts_of(saved(tmp_path, name, jsonl()))
    with pytest.raises(DataError, match=f"If it is compressed, its name must end in .*{suffix}"):
        texts_of(saved(tmp_path, "a.jsonl", packed))


def test_zstd_with_a_long_window_and_a_skippable_frame(tmp_path):
    """As `zstd --long=31` and `pzstd` write them."""
    options = zstandard.ZstdCompressionParameters(window_log=31)
    packer = zstandard.ZstdCompressor(compression_params=options).compressobj()
    packed = packer.compress(jsonl().encode()) + packer.flush()
    assert texts_of(saved(tmp_path, "a.jsonl.zstd", b"P*M\x18\1\0\0\0?" + packed)) == TEXTS


def test_json_as_python_writes_it(tmp_path):
    rows = [{"text": "half \ud83d", "id": 2**70, "score": float("inf")}, {"text": float("nan")}]
    assert texts_of(saved(tmp_path, "a.json", json.dumps(rows))) == ["half \ud83d", None]


@given(
    texts=st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff"))),
    indent=st.sampled_from([None, 1]),
    chunk=st.integers(1, 40),
    delimiter=st.sampled_from(",;\t|"),
)
def test_any_text_comes_back(tmp_path_factory, texts, indent, chunk, delimiter):
    folder, texts = tmp_path_factory.mktemp("any"), ["first", *texts]
    rows = [{"n": -1.5e-9, "text": text, "ok": False} for text in texts]
    with pytest.MonkeyPatch.context() as patch:
        shrink(patch, json_block=chunk)
        assert texts_of(saved(folder, "a.json", json.dumps(rows, indent=indent))) == texts
        assert texts_of(saved(folder, "a.jsonl", jsonl(rows))) == texts
    assert texts_of(saved(folder, "a.csv", table(delimiter, rows)), quoting=True) == texts


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("text\none, two; three\n", ["one, two; three"]),
        ("sep=;\na,b;text\n1;x, y\n", ["x, y"]),
        ('id, text\n1, "x, y"\n', ["x, y"]),
        ("id;a, b;text\n1;2;x, y\n", ["x, y"]),
        ("text,pick|'a'|'b',n\nx,y,z\n", ["x"]),
        ("id,text,,\n1,x,,\n", ["x"]),
        ("ID,Text\n1,x\n", ["x"]),
        ("id,text\n1," + "x" * 200_000, ["x" * 200_000]),
    ],
    ids=[
        "one column",
        "excel",
        "spaces",
        "comma in a name",
        "single quotes",
        "empty columns",
        "capitals",
        "long cell",
    ],
)
def test_tables(tmp_path, content, expected):
    assert texts_of(saved(tmp_path, "a.csv", content)) == expected


def test_nulls(tmp_path):
    path = saved(tmp_path, "a.jsonl", '{"text": null}\nnull\n{"text": NaN}\n{"text": "x"}\n')
    assert texts_of(path) == [None, None, None, "x"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"ok\n" * 9000 + b"caf\xe9\n", "a.txt, line 9001: this is not utf-8.*cp1252"),
        ("a.txt", b"okay\nno\0\0\0", "a.txt, line 2: there is a NUL"),
        ("a.txt", "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.jsonl", '"a"\n\n{"text": oops}\n"b"', "a.jsonl, line 3: this is not valid JSON"),
        ("a.jsonl", '"a"\n{"text": "cut', "line 2: .*Unterminated string"),
        ("a.json", '["a",\n"b"', "line 2: this is not valid JSON"),
        ("a.json", '["He said ""hi""", "b"]', "line 1: .*Expecting ',' or ']'"),
        ("a.json", '["a",\n,"b"]', "line 2: this is not valid JSON"),
        ("a.txt", b"ok\r" * 90 + b"caf\xe9\r", "a.txt, line 91: this is not utf-8"),
        ("a.json", "[" * 100_000, "line 1: this is not valid JSON"),
        ("a.jsonl", '"a"\n7\n', "line 2: a record must be text or an object"),
        ("a.jsonl", '"a"\n{"body": "b", "id": 1}', "line 2: .*no field 'text'.*'body', 'id'"),
        ("a.jsonl", '{"text": 7}', "line 1: the field 'text' holds int"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,c, d\n', "a.csv, line 4: the row has 3 cells"),
        ("a.csv", "id,text\n1,a\nb\n", "line 3: the row has 1 cells"),
        ("a.csv", 'id,text\n1,"a\n2,b\n', "line 2: a quoted cell does not end"),
        ("a.csv", "text,text\na,b\n", "line 1: the header has 'text' twice"),
        ("a.parquet", "PAR1 and no more", "a.parquet is cut, damaged or not Parquet"),
        ("a.jsonl", '["q1","a1"]\n["q2","a2"]', "line 1: this array may be one record"),
        ("a.json", '"a"\n[{"text": "q"}]', "line 2: this array may be one record"),
        ("a.docx", "x", "a.docx has no known format"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_faults_name_their_place(tmp_path, name, content, message):
    with pytest.raises(DataError, match=message):
        texts_of(saved(tmp_path, name, content))


def test_a_given_encoding_yields_to_a_mark(tmp_path):
    saved(tmp_path, "1.txt", "café".encode("cp1252"))
    saved(tmp_path, "2.txt", "café".encode("utf-8-sig"))
    assert texts_of(tmp_path, encoding="cp1252") == ["café", "café"]


def test_a_given_encoding_that_would_garble_utf8_warns(tmp_path):
    saved(tmp_path, "1.txt", "café".encode("cp1252"))
    saved(tmp_path, "2.txt", "café")
    with pytest.warns(DataWarning, match="2.txt looks like UTF-8"):
        texts_of(tmp_path, encoding="cp1252")


def test_parquet(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.Table.from_pylist([*ROWS, {"id": 9, "text": None}]), path, row_group_size=3)
    assert texts_of(path) == [*TEXTS, None]
    assert next(open_records(path).read(only="text")).fields == {"text": "plain"}
    with pytest.raises(DataError, match="row 1: .*'id', 'text'"):
        next(open_records(path).read(only="body")).text("body")


def test_folders_globs_and_lists(tmp_path):
    for name in ["10.txt", "2.txt", "README.txt", "README.md", ".hidden.txt"]:
        saved(tmp_path, name, name)
    assert texts_of(tmp_path) == texts_of(f"{tmp_path}/*") == ["2.txt", "10.txt"]
    assert texts_of([f"{tmp_path}/10.txt", tmp_path / "2.txt"]) == ["10.txt", "2.txt"]
    assert texts_of(["see 2.txt", "and more"]) == ["see 2.txt", "and more"]


def test_objects():
    dataset = datasets.Dataset.from_list(ROWS)
    splits = datasets.DatasetDict(train=dataset, test=dataset.select([0]))
    for data in [ROWS, TEXTS, dataset, dataset.to_iterable_dataset(3), splits]:
        assert texts_of(data) == TEXTS
    assert texts_of(splits, split="test") == ["plain"]
    once = open_records(iter([None, *TEXTS]))
    assert once.first().text("text") == "plain"
    assert [record.text("text") for record in once.read()] == [None, *TEXTS]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ({"text": ["a"]}, {}, "A dict cannot be read"),
        (datasets.Dataset.from_list(ROWS).to_pandas(), {}, "A DataFrame cannot be read"),
        ("missing/train.jsonl", {}, "missing/train.jsonl does not exist"),
        (["a"], {"split": "test"}, "for hub data sets"),
        ("a.txt", {"encoding": "klingon"}, "no text encoding"),
    ],
)
def test_what_is_no_input(data, options, message):
    with pytest.raises(DataError, match=message):
        open_records(data, **options)


@given(sizes=st.lists(st.integers(0, 6), min_size=1, max_size=5), count=st.integers(1, 6))
def test_shares_hold_each_record_once_and_continue_anywhere(tmp_path_factory, sizes, count):
    folder = tmp_path_factory.mktemp("shares")
    for file, size in enumerate(sizes):
        saved(folder, f"{file}.json", json.dumps([f"{file}.{i}" for i in range(size)]))
    seen = []
    for index in range(count):
        share = open_records(folder).share(index, count)
        own = list(share.read())
        seen += [record.text("text") for record in own]
        for place, record in enumerate(own):
            assert list(share.read(record.position)) == own[place + 1 :]
    assert sorted(seen) == [f"{file}.{i}" for file, size in enumerate(sizes) for i in range(size)]


@pytest.mark.parametrize("name", ["a.txt", "a.json", "a.json.zst"])
def test_memory_stays_flat(tmp_path, name):
    texts = [f"{number**9} " * 120 for number in range(8000)]
    content = ("\n".join(texts) if name == "a.txt" else json.dumps(texts)).encode()
    path = saved(tmp_path, name, zstandard.compress(content) if "zst" in name else content)
    tracemalloc.start()
    count = sum(1 for _ in open_records(path).read())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == len(texts)
    assert peak < len(content) / 3


@pytest.mark.parametrize("texts", [['"Hello', "second", '5 feet 2"', "last"], ['"Hello" she said']])
def test_stray_quotes(tmp_path, texts):
    path = saved(tmp_path, "a.tsv", "id\ttext\n" + "".join(f"1\t{text}\n" for text in texts))
    with pytest.raises(DataError, match="a.tsv, line 2: .*--no-quoting"):
        texts_of(path)
    assert texts_of(path, quoting=False) == texts


def test_splits_are_not_merged_silently(tmp_path):
    for name in ["train.txt", "test.txt"]:
        saved(tmp_path, name, name)
    with pytest.raises(DataError, match="train.txt and test.txt"):
        texts_of(tmp_path)
    with pytest.warns(DataWarning, match="train.txt and test.txt"):
        assert len(texts_of(f"{tmp_path}/*")) == 2


@pytest.mark.parametrize("pattern", ["", "*jsonl*"])
def test_files_of_unknown_format_are_named(tmp_path, pattern):
    for name in ["a.jsonl", "b.jsonl.1", "b.jsonl_part2"]:
        saved(tmp_path, name, '"x"')
    with pytest.warns(DataWarning, match="left out.*b.jsonl.1, .*b.jsonl_part2"):
        assert texts_of(tmp_path / pattern) == ["x"]
