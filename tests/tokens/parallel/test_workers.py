"""Any workers must write the files that one plain reader would."""

import concurrent.futures as futures
import gzip
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import warnings

import datasets
import fsspec
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models

from jaxdata import DataError, tokens
from jaxdata._text.records.opening import open_records
from jaxdata.errors import DataWarning
from jaxdata.tokens._tokenize import workers
from tests.helpers import CPU_ONLY, run_python
from tests.sizes import shrink
from tests.tiny_tokenizer import EOS, contents, ids_in, sentences, tiny_tokenizer

TEXTS = sentences(np.random.default_rng(2), 300, longest=20)
ROWS = [{"text": text, "n": number} for number, text in enumerate(TEXTS)]
CHATS = [
    {"messages": [{"role": "user", "content": text}, {"role": "assistant", "content": "<end>no"}]}
    for text in TEXTS
]
TOKENIZER = tiny_tokenizer()


@pytest.fixture(autouse=True)
def small_tasks(monkeypatch):
    shrink(monkeypatch, batch_characters=700)


@pytest.fixture(scope="module")
def pool():
    with futures.ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as executor:
        yield executor


class Inline(futures.Executor):
    """Runs each task at once, after `before`, and notes what it was sent."""

    def __init__(self, before=lambda: None):
        self.before, self.sent = before, []

    def submit(self, function, *arguments):
        self.sent.append(sum(len(each) for each in arguments if each))
        self.before()
        future = futures.Future()
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future


def run(data, folder, **options):
    return tokens.tokenize(data, folder, TOKENIZER, **{"shard_tokens": 500} | options)


def as_lines(rows, end="\n"):
    return "".join(json.dumps(row, ensure_ascii=False) + end for row in rows).encode()


def written(path, rows):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=int(path.stem))
    elif path.suffix == ".csv":
        path.write_text("text,n\n" + "".join(f"{row['text']},{row['n']}\n" for row in rows))
    else:
        path.write_bytes({".gz": gzip.compress}.get(path.suffix, bytes)(as_lines(rows)))
    return path


def assert_as_read_in_order(data, folder):
    """The oracle is the sequential reader, whose positions older manifests hold too."""
    records = list(open_records(data).read(only="text"))
    texts = [text for each in records if (text := each.text("text")) and text.strip()]
    assert ids_in(folder) == [[*ids, EOS] for ids in TOKENIZER(texts)["input_ids"]]
    manifest = json.loads((folder / "tokens.manifest.json").read_text())
    assert manifest["read"]["position"] == list(records[-1].position)
    assert sum(manifest["skipped"].values()) == len(records) - len(texts)


def stop(data, folder, after, **options):
    def progress(done, total):
        if len(list(folder.glob("*.idx"))) >= after:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(data, folder, progress=progress, **options)


NAMES = ["a.jsonl", "a.jsonl.gz", "a.csv", "4.parquet", "250.parquet"]


@pytest.mark.parametrize("name", [*NAMES, "folder", "list", "Dataset"])
def test_every_input_gives_the_same_files(tmp_path, pool, name):
    if name == "folder":
        data = [written(tmp_path / each, ROWS[i::5]) for i, each in enumerate(NAMES)]
    elif name in NAMES:
        data = written(tmp_path / name, ROWS)
    else:
        data = ROWS if name == "list" else datasets.Dataset.from_list(ROWS)
    run(data, tmp_path / "one")
    assert_as_read_in_order(data, tmp_path / "one")
    run(data, tmp_path / "many", executor=pool)
    stop(data, tmp_path / "mixed", 2, executor=pool)
    stop(data, tmp_path / "mixed", 5)
    run(data, tmp_path / "mixed", executor=pool)
    assert contents(tmp_path / "one") == contents(tmp_path / "many") == contents(tmp_path / "mixed")


@pytest.mark.parametrize("name", ["a.jsonl", "9.parquet"])
def test_chats_pairs_and_parts(tmp_path, pool, name):
    pairs = [{"prompt": text, "chosen": " yes", "rejected": " no"} for text in TEXTS]
    for number, (rows, shard) in enumerate([(CHATS, (0, 1)), (pairs, (0, 1)), (pairs, (1, 3))]):
        one, many = tmp_path / f"one{number}", tmp_path / f"many{number}"
        run(written(tmp_path / name, rows), one, shard=shard)
        run(tmp_path / name, many, shard=shard, executor=pool)
        assert contents(one) == contents(many)


ODD_LINES = [
    *(b'{"text": "cat"}', b'"mat \xf0\x9f\x99\x82"', b' {"text": "' + b"dogs " * 30 + b'"}\t'),
    *(b"", b" ", b"null", b'{"text": " "}', b'\xef\xbb\xbf"sat"', b'"a\xe2\x80\xa8b"'),
    *(b'{\n"text":\n"far"\n}', b'"on" "a"', b'{"in": [\n{"text": "no"}\n], "text": "yes"}'),
]


@pytest.mark.filterwarnings("ignore:Records were skipped")
@given(
    lines=st.lists(st.sampled_from(ODD_LINES[:9]), max_size=20),
    later=st.lists(st.sampled_from(ODD_LINES), max_size=6),
    end=st.sampled_from([b"\n", b"\n", b"\r\n", b"\r"]),
    name=st.sampled_from(["a.jsonl", "a.jsonl.gz", "a.txt"]),
    size=st.integers(1, 90),
    executor=st.sampled_from([Inline(), Inline(), None]),
)
def test_slices_may_fall_anywhere(tmp_path_factory, lines, later, end, name, size, executor):
    folder = tmp_path_factory.mktemp("slices")
    content = end.join([b'"cat"', *lines, b'"ran"', *later])
    (folder / name).write_bytes(gzip.compress(content) if name.endswith("gz") else content)
    with pytest.MonkeyPatch.context() as patch:
        shrink(patch, batch_characters=size)
        stop(folder / name, folder / "out", 1 + len(lines) % 2, shard_tokens=1, executor=executor)
        run(folder / name, folder / "out", shard_tokens=1, executor=executor)
    assert_as_read_in_order(folder / name, folder / "out")


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"oops", "not valid JSON"),
        (b'{"text": 7}', "holds int"),
        (b'["a", "b"]', "may be one record"),
        (b'"\xff"', "not utf-8"),
        (b'"a\0"', "NUL byte"),
        (b'"\\ud83d"', "half of a character"),
    ],
)
def test_errors_name_the_line(tmp_path, pool, name, line, message):
    pack = gzip.compress if name.endswith("gz") else bytes
    (tmp_path / name).write_bytes(pack(as_lines(ROWS * 4, "\n\n") + line + b"\n" + as_lines(ROWS)))
    with pytest.raises(DataError, match=f"{name}, line 2401: .*{message}"):
        run(tmp_path / name, tmp_path / "out", executor=pool, shard_tokens=5000)
    assert len(list((tmp_path / "out").glob("*.idx"))) >= 1


def test_errors_name_the_row_or_the_cut_file(tmp_path, pool):
    rows = [*CHATS, {"messages": [{"role": None, "content": "a"}]}]
    with pytest.raises(DataError, match="7.parquet, row 301: "):
        run(written(tmp_path / "7.parquet", rows), tmp_path / "a", executor=pool)
    (tmp_path / "cut.jsonl.gz").write_bytes(gzip.compress(as_lines(ROWS * 40))[:-9])
    with pytest.raises(DataError, match="cut.jsonl.gz is cut"):
        run(tmp_path / "cut.jsonl.gz", tmp_path / "b", shard_tokens=1 << 20)


@pytest.mark.parametrize(("name", "unit"), [("a.jsonl", "line"), ("5.parquet", "row")])
def test_warnings_come_once_from_their_first_place(tmp_path, pool, name, unit):
    rows = [
        {"prompt": text, "completion": "" if i % 50 == 49 else " no", "context": "?" * (i >= 120)}
        for i, text in enumerate(TEXTS)
    ]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = run(written(tmp_path / name, rows), tmp_path / "out", executor=pool)
    ignored, skipped = (str(each.message) for each in caught)
    assert f"{name}, {unit} 121: the field 'context' is ignored" in ignored
    assert f"6 blank or null. One is at {tmp_path / name}, {unit} 50." in skipped
    assert result.skipped == {"blank or null": 6}


@pytest.mark.parametrize("name", ["a.jsonl", "4.parquet"])
def test_workers_read_their_own_slices_and_get_the_tokenizer_once(tmp_path, name):
    executor, path = Inline(), written(tmp_path / name, [{"text": t * 9} for t in TEXTS[:100]])
    run(path, tmp_path / "out", executor=executor)
    first, *later = executor.sent
    assert len(later) > 20
    assert max(later) == pytest.approx(min(later), abs=20)  # They hold no text.
    assert first > 2 * max(later)


def test_a_new_worker_is_sent_the_tokenizer(tmp_path):
    executor = Inline(lambda: len(executor.sent) % 7 or workers._recipes.clear())
    run(ROWS, tmp_path, executor=executor)
    assert_as_read_in_order(ROWS, tmp_path)


def test_few_tasks_are_in_flight(tmp_path):
    executor, ahead = Inline(), []
    run(ROWS, tmp_path, executor=executor, progress=lambda *_: ahead.append(len(executor.sent)))
    assert max(sent - taken for taken, sent in enumerate(ahead)) <= 4 < len(ahead)


@pytest.mark.parametrize("name", ["a.jsonl", "4.parquet"])
def test_a_file_that_workers_lack_is_read_for_them(tmp_path, pool, name):
    url = f"memory://{tmp_path.name}/{name}"  # Each process has a memory of its own.
    fsspec.filesystem("memory").pipe(url, written(tmp_path / name, ROWS).read_bytes())
    with pytest.warns(DataWarning, match=f"A worker does not have .*{name}"):
        run(url, tmp_path / "lacking", executor=pool)
    run(url, tmp_path / "having", executor=Inline())
    assert_as_read_in_order(url, tmp_path / "lacking")
    assert contents(tmp_path / "lacking") == contents(tmp_path / "having")


def test_a_worker_does_not_read_another_file_of_that_name(tmp_path):
    path = written(tmp_path / "a.jsonl", ROWS)
    own, status = path.read_bytes(), path.stat()

    class Elsewhere(Inline):
        def submit(self, *arguments):
            path.write_bytes(own.replace(b"cat", b"mat"))
            future = super().submit(*arguments)
            path.write_bytes(own)
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
            return future

    with pytest.warns(DataWarning, match="has another file by that name"):
        run(path, tmp_path / "out", executor=Elsewhere())
    assert_as_read_in_order(path, tmp_path / "out")


def test_a_manifest_without_a_vocabulary_is_continued_and_joined(tmp_path):
    def strip(path):
        manifest = json.loads(path.read_text())
        del manifest["tokenizer"]["vocabulary"]
        path.write_text(json.dumps(manifest))

    stop(ROWS, tmp_path / "old", 2)
    strip(tmp_path / "old/tokens.manifest.json")
    for name in "old", "new":
        run(ROWS, tmp_path / name)
    assert contents(tmp_path / "old") == contents(tmp_path / "new")
    run(ROWS, tmp_path / "parts", shard=(0, 2))
    strip(tmp_path / "parts/tokens-00000-of-00002.manifest.json")
    run(ROWS, tmp_path / "parts", shard=(1, 2))
    assert len(tokens.load(tmp_path / "parts")) == len(ROWS)
    answers = [{"prompt": "a", "completion": " b"}] * 2
    tokens.tokenize(answers, tmp_path / "examples", TOKENIZER, shard=(0, 2))
    strip(tmp_path / "examples/tokens-00000-of-00002.manifest.json")
    with pytest.warns(DataWarning, match="begun by an earlier jaxdata"):
        tokens.tokenize(answers, tmp_path / "examples", TOKENIZER, shard=(1, 2))


def test_the_vocabulary_covers_only_what_ids_mean(tmp_path):
    def vocabulary(tokenizer):
        shutil.rmtree(tmp_path)
        tokens.tokenize(["a"], tmp_path, tokenizer, eos_id=0)
        manifest = json.loads((tmp_path / "tokens.manifest.json").read_text())
        return manifest["tokenizer"]["vocabulary"]

    larger = tiny_tokenizer()
    larger.add_tokens(["new"])
    assert vocabulary(TOKENIZER) == vocabulary(tiny_tokenizer("<bos> $A", None))
    assert vocabulary(TOKENIZER) != vocabulary(larger)
    one, swapped = (Tokenizer(models.WordLevel({"a": i, "é": 1 - i})) for i in (0, 1))
    assert vocabulary(swapped) != vocabulary(one) == "897d6178729785872be9b0396569e709"


@pytest.mark.parametrize("read", [{"position": [0]}, {"checksum": "x"}, {"position": [None] * 3}])
def test_a_damaged_place_in_a_manifest_is_refused(tmp_path, read):
    run(TEXTS[:3], tmp_path)
    path = tmp_path / "tokens.manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"read": read}))
    with pytest.raises(DataError, match="damaged or not a corpus manifest"):
        run(TEXTS[:3], tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"processes": -1}, "processes must be a whole number"),
        ({"processes": 2, "executor": Inline()}, "Give only one"),
        ({"executor": "tcp://127.0.0.1:1"}, "client.get_executor"),
    ],
)
def test_bad_workers(tmp_path, options, message):
    with pytest.raises(DataError, match=message):
        run(ROWS, tmp_path, **options)


def test_a_worker_of_another_version_is_refused(tmp_path, monkeypatch):
    executor = Inline(lambda: monkeypatch.setattr(workers, "__version__", "0.0"))
    with pytest.raises(DataError, match="A worker has jaxdata 0.0 .* Install the same"):
        run(ROWS, tmp_path, executor=executor)


@pytest.mark.slow
def test_a_killed_process_stops_the_run_and_the_command_continues(tmp_path, command):
    path, before = written(tmp_path / "a.jsonl", ROWS), set(multiprocessing.active_children())
    TOKENIZER.save_pretrained(tmp_path / "model")

    def kill(done, total):
        if done > total // 3:
            for process in set(multiprocessing.active_children()) - before:
                process.kill()

    arguments = path, tmp_path / "out", tmp_path / "model"
    with pytest.raises(DataError, match="workers were lost.*again to continue"):
        tokens.tokenize(*arguments, shard_tokens=500, processes=1, progress=kill)
    flags = "--tokenizer", arguments[2], "--shard-tokens", 500, "--processes", 2
    assert command("tokenize", *arguments[:2], *flags)[0] == 0
    assert_as_read_in_order(path, tmp_path / "out")
    assert set(multiprocessing.active_children()) == before


UNGUARDED = """
import multiprocessing, os, signal, sys, tokenizers
from jaxdata import tokens

def die(done, total):
    print(*(each.pid for each in multiprocessing.active_children()), flush=True)
    sys.stdin.readline()
    os.kill(os.getpid(), signal.SIGKILL)

backend = tokenizers.Tokenizer.from_file(sys.argv[1])
tokens.tokenize(["cat"], sys.argv[2], backend, eos_id=0, processes=1, progress=die)
"""


def test_processes_do_not_run_the_script_and_end_with_it(tmp_path):
    TOKENIZER.backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    (script := tmp_path / "script.py").write_text(UNGUARDED)
    command = [sys.executable, script, tmp_path / "tokenizer.json", tmp_path / "out"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=CPU_ONLY, **pipes) as driver:
        assert "spawn" in " ".join(psutil.Process(int(driver.stdout.readline())).cmdline())
        driver.communicate(b"\n", timeout=60)  # Returns once the worker has closed its output too.
    assert driver.returncode == -signal.SIGKILL


def test_workers_import_nothing_heavy():
    code = "import sys, jaxdata.tokens._tokenize.workers; print(*sys.modules)"
    assert not {"jax", "ml_dtypes", "torch", "transformers"} & set(run_python(code).stdout.split())
