"""Stopping and continuing, parts, and what may happen to a folder."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest

from jaxdata import DataError, tokens
from jaxdata.errors import DataWarning
from tests.helpers import CPU_ONLY, documents_of
from tests.sizes import shrink
from tests.tiny_tokenizer import contents, ids_in, sentences, tiny_tokenizer

TEXTS = sentences(np.random.default_rng(1), 400, longest=30)
KILLED = """
import os, signal, sys, tokenizers
from jaxdata import tokens
from jaxdata.tokens._tokenize import batches

def die(done, total):
    if any(name.startswith(".tokens-00003.bin") for name in os.listdir(sys.argv[2])):
        os.kill(os.getpid(), signal.SIGKILL)

batches.CHARACTERS = 300
backend = tokenizers.Tokenizer.from_file(sys.argv[3])
tokens.tokenize(*sys.argv[1:3], backend, eos_id=0, shard_tokens=1000, progress=die)
"""


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    shrink(monkeypatch, batch_characters=1000)


@pytest.fixture
def files(tmp_path):
    (tmp_path / "in").mkdir()
    for number, texts in enumerate([TEXTS[:300], TEXTS[300:350], TEXTS[350:]]):
        (tmp_path / f"in/{number}.txt").write_text("\n".join(texts), "utf-8")
    return tmp_path / "in"


def run(data, folder, tokenizer=None, **options):
    return tokens.tokenize(
        data, folder, tokenizer or tiny_tokenizer(), **{"shard_tokens": 1000} | options
    )


def stop(data, folder, after=20):
    """Presses Ctrl-C after some batches."""
    left = iter(range(after))

    def progress(done, total):
        if next(left, None) is None:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(data, folder, progress=progress)


def test_a_killed_run_on_other_threads_continues_to_the_same_bytes(tmp_path, files):
    backend, out = tiny_tokenizer().backend_tokenizer, tmp_path / "out"
    backend.save(str(tmp_path / "tokenizer.json"))
    command = [sys.executable, "-c", KILLED, files, out, tmp_path / "tokenizer.json"]
    killed = subprocess.run(command, env=CPU_ONLY | {"RAYON_NUM_THREADS": "5"}, timeout=120)
    assert killed.returncode == -signal.SIGKILL
    assert any(name.endswith(".partial") for name in os.listdir(out))
    for name in ("", "*.bin"):
        with pytest.raises(DataError, match="unfinished corpus"):
            tokens.load(out / name)
    kept = (out / "tokens-00001.bin").stat().st_ino
    run(files, out, backend, eos_id=0)
    run(files, tmp_path / "whole", backend, eos_id=0)
    assert contents(out) == contents(tmp_path / "whole")
    assert (out / "tokens-00001.bin").stat().st_ino == kept


@pytest.mark.parametrize("after", [0, 7, 30])
def test_a_stream_of_pairs_with_blanks_continues_to_the_same_bytes(tmp_path, after):
    pairs = [
        {"prompt": text, "chosen": " yes" if number % 7 else None, "rejected": " no"}
        for number, text in enumerate(TEXTS)
    ]
    stop(iter(pairs), tmp_path / "out", after)
    for name in ("out", "whole"):
        with pytest.warns(DataWarning, match="58 blank"):
            assert run(iter(pairs), tmp_path / name).records == 342
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


@pytest.mark.parametrize("finished", [False, True])
def test_another_run_is_refused(tmp_path, files, finished):
    out = tmp_path / "out"
    (run if finished else stop)(files, out)
    before = {path.name: path.read_bytes() for path in out.glob("tokens*")}
    for difference, data, options in [
        ("input", files / "1.txt", {}),
        ("shard_tokens option", files, {"shard_tokens": 999}),
        ("end-of-text id", files, {"eos_id": 1}),
        ("tokenizer", files, {"tokenizer": tiny_tokenizer("<bos> $A")}),
        ("number of parts", files, {"shard": (0, 2)}),
    ]:
        with pytest.raises(DataError, match=f"made with another {difference}|not the {difference}"):
            run(data, out, **options)
    text = (files / "0.txt").read_bytes()
    # Between the blocks that the fingerprint samples.
    (files / "0.txt").write_bytes(text[:2000] + text[2000:].replace(b"cat", b"mat", 1))
    with pytest.raises(DataError, match="made with another input|not the input"):
        run(files, out)
    assert {path.name: path.read_bytes() for path in out.glob("tokens*")} == before


def test_another_stream_is_refused(tmp_path):
    stop(TEXTS, tmp_path / "a")
    with pytest.raises(DataError, match="not the input that was read before"):
        run(["other", *TEXTS[1:]], tmp_path / "a")
    run(iter(TEXTS[:9]), tmp_path / "b")
    with pytest.raises(DataError, match="another input"):
        run(iter(TEXTS[:10]), tmp_path / "b")


def test_a_finished_run_is_only_checked(tmp_path):
    assert run(TEXTS, tmp_path) == run(TEXTS, tmp_path)
    path = tmp_path / "tokens-00001.bin"
    path.write_bytes(path.read_bytes()[::-1])
    with pytest.raises(DataError, match="tokens-00001.bin is cut or damaged: its SHA-256"):
        run(TEXTS, tmp_path)


def test_a_run_that_wrote_nothing_does_not_bind_the_folder(tmp_path):
    with pytest.raises(DataError, match="holds int"):
        run([{"text": 7, "body": "cat"}], tmp_path)
    assert run([{"text": 7, "body": "cat"}], tmp_path, field="body").records == 1


@pytest.mark.parametrize("name", ["notes.txt", "tokens-00000.bin", "tokens.manifest.json"])
def test_other_files_are_left_alone(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(DataError, match=name):
        run(TEXTS, tmp_path)
    with pytest.raises(DataError, match="is a file"):
        run(TEXTS, tmp_path / name)
    assert contents(tmp_path) == {name: b"mine"}


def test_one_part_has_one_writer(tmp_path):
    with pytest.raises(DataError, match="Another process is writing"):
        run(TEXTS, tmp_path, progress=lambda *_: run(TEXTS, tmp_path))


@pytest.mark.parametrize("parts", [2, 3, 5])
def test_parts_make_one_corpus(tmp_path, files, parts):
    out = tmp_path / "out"
    for part in reversed(range(1, parts)):
        run(files, out, shard=(part, parts))
    with pytest.raises(DataError, match=f"lacks --shard 0/{parts}\\."):
        tokens.load(out)
    run(files, out, shard=(0, parts))
    run(files, tmp_path / "whole")
    joined, whole = documents_of(tokens.load(out)), ids_in(tmp_path / "whole")
    assert joined == whole if parts <= 3 else sorted(joined) == sorted(whole)


def test_a_part_may_be_empty_but_not_foreign(tmp_path):
    for part in range(2):
        run(["cat"], tmp_path / "a", shard=(part, 2))
    assert len(tokens.load(tmp_path / "a")) == 1
    run(["cat"], tmp_path / "b", shard=(1, 2), eos_id=1)
    for path in (tmp_path / "b").iterdir():
        path.replace(tmp_path / "a" / path.name)
    with pytest.raises(DataError, match="mixes two corpora.*end-of-text id"):
        tokens.load(tmp_path / "a")


def test_progress_rises_to_the_size_of_the_input(tmp_path, files):
    calls = []
    run(files, tmp_path / "out", progress=lambda *call: calls.append(call))
    assert calls == sorted(calls)
    assert calls[0][0] < calls[-1][0] == calls[-1][1] == sum(map(len, contents(files).values()))


@pytest.mark.parametrize("parts", [1, 2])
def test_a_mended_input_continues_to_the_same_bytes(tmp_path, files, parts):
    lines = [f'"{text}"\n' for text in TEXTS * 4]
    path, out = files / "3.jsonl", tmp_path / "out"
    path.write_text("".join([*lines, "oops\n", *lines[:5]]), "utf-8")
    for part in range(parts - 1):
        run(files, out, shard=(part, parts))
    with pytest.raises(DataError, match="Fix or remove"):
        run(files, out, shard=(parts - 1, parts))
    kept = {each: each.stat().st_ino for each in out.glob("*.bin")}
    path.write_text("".join([*lines, *lines[:5]]), "utf-8")
    for part in reversed(range(parts)):
        run(files, out, shard=(part, parts))
        run(files, tmp_path / "whole", shard=(part, parts))
    assert contents(out) == contents(tmp_path / "whole")
    assert kept == {each: each.stat().st_ino for each in kept} != {}
