import email.utils
import json
import os
import pickle
import shutil
import subprocess
import sys
import time
from itertools import islice
from pathlib import Path

import fsspec
import numpy as np
import pytest

import jaxdata
from jaxdata import DataError, DataWarning, calibration, checkpoints, models, tokens, weights
from jaxdata._files.access import Access
from jaxdata._files.find import find_file
from jaxdata._files.remote.block_cache import BlockCache
from jaxdata._text.records.opening import open_records
from tests.helpers import DATA, assert_same, random_documents, write_megatron, write_raw
from tests.servers import Handler, serving, serving_s3
from tests.sizes import shrink
from tests.tiny_tokenizer import tiny_tokenizer

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*no counted target"),
    pytest.mark.usefixtures("quick_retries"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    for name in ("tokens", "allamo", "corpus_v1"):
        shutil.copytree(DATA / name, folder / name)
    (folder / "shards").mkdir()
    for number in (1, 2, 10):
        write_megatron(folder / f"shards/{number}", random_documents(number, 400))
    write_raw(folder / "large.bin", np.random.default_rng(0).integers(50257, size=5_000_000))
    (folder / "text.jsonl").write_text('{"text": "one"}\n{"text": "two"}\n')
    return folder


@pytest.fixture
def server(folder):
    with serving(folder) as server:
        yield server


@pytest.fixture(scope="module")
def bucket(folder):
    """moto's S3 server, with the folder uploaded. Returns the options that reach it."""
    with serving_s3() as options:
        files = [path for path in folder.rglob("*") if path.is_file()]
        contents = {f"bucket/{path.relative_to(folder)}": path.read_bytes() for path in files}
        fsspec.filesystem("s3", **options).pipe(contents)
        yield options


def batches(corpus):
    sources = [tokens.pack(corpus, 16, overlong="split")]
    if corpus.kind == "documents":
        sources.append(tokens.blocks(corpus, 16, segments=True, tail="pad"))
    loaders = [jaxdata.loader(rows, 24, seed=0) for rows in sources]
    return [{"fingerprint": corpus.fingerprint}, *(b for each in loaders for b in each)]


PATHS = [
    "shards",
    "shards/*.bin",
    "corpus_v1",
    "tokens/large.megatron",
    "tokens/large.ds",
    "tokens/small.llmc.bin",
    "allamo/stream.pt",
    "allamo/list.pt",
    "allamo/sft.alm",
]


@pytest.mark.parametrize("path", PATHS)
def test_a_bucket_gives_the_same_batches_as_the_disk(folder, bucket, path):
    corpus = tokens.load(f"s3://bucket/{path}", storage_options=bucket)
    assert_same(batches(pickle.loads(pickle.dumps(corpus))), batches(tokens.load(folder / path)))


@pytest.mark.parametrize("path", PATHS)
def test_a_server_gives_the_same_batches_as_the_disk(folder, server, path):
    assert_same(batches(tokens.load(f"{server.url}/{path}")), batches(tokens.load(folder / path)))


@pytest.mark.parametrize("fault", [503, 429, "short", "hang up", "wrong range", "ignore range"])
def test_faults_that_pass_change_nothing(folder, server, fault):
    server.latency = 0.002
    server.fault = lambda path, number: fault if number % 3 == 0 else None
    corpus = tokens.load(f"{server.url}/shards/*.bin")
    assert_same(batches(corpus), batches(tokens.load(folder / "shards")))


@pytest.mark.parametrize(
    ("fault", "message", "requests"),
    [
        (503, "after 8 attempts.*503", 8),
        ("short", "as if it were cut", 8),
        ("hang up", "after 8 attempts", 8),
        ("wrong range", "for a range from", 8),
        ("ignore range", "ignores ranges", 1),
        (400, "cannot be read.*400", 1),
        (403, "denied.*storage_options", 1),
        (404, "gone since it was opened", 1),
    ],
)
def test_faults_that_stay_are_clear_errors(server, monkeypatch, fault, message, requests):
    shrink(monkeypatch, whole_answer_bytes=1000)
    rows = tokens.blocks(tokens.load(f"{server.url}/large.bin"), 8)
    server.requests.clear()
    server.fault = lambda *_: fault
    with pytest.raises(DataError, match=message) as error:
        rows[5]
    assert f"{server.url}/large.bin" in str(error.value)
    assert server.requests.total() == requests


@pytest.mark.parametrize("fault", [503, 401, "web page"])
def test_an_index_that_fails_is_not_taken_for_absent(server, fault):
    server.fault = lambda path, _: fault if path.endswith(".idx") else None
    with pytest.raises(DataError, match="1.idx (cannot be read|is denied)"):
        tokens.load(f"{server.url}/shards/1.bin")


def test_what_a_server_leaves_open_is_warned_of(server, cache):
    server.fault = lambda path, _: 403 if path.endswith(".idx") else None
    with pytest.warns(DataWarning, match="answers 403"):
        tokens.load(f"{server.url}/large.bin")
    server.fault = lambda *_: "no version"
    with pytest.warns(DataWarning, match="not cached"):
        tokens.load(f"{server.url}/large.bin", cache_bytes=1 << 22)
    assert not list(cache.iterdir())


def test_wrong_addresses(server, bucket):
    for path, message in {"no.bin": "does not exist", "no*.bin": "matches no file"}.items():
        for root, options in ((server.url, {}), ("s3://bucket", bucket), ("s3://other", bucket)):
            with pytest.raises(DataError, match=message):
                tokens.load(f"{root}/{path}", storage_options=options)
    for url in (f"{server.url}/large.bin?key=secret", server.url.replace("//", "//me:secret@")):
        with pytest.raises(DataError, match="has a query or a password") as error:
            tokens.load(url)
        assert "secret" not in str(error.value)
    with pytest.raises(DataError, match="only the file's name"):
        tokens.load(f"{server.url}/**")
    with pytest.raises(DataError, match="does not exist, or is a folder .* no index page"):
        tokens.load(f"{server.url}/unlisted")
    assert tokens.load(server.url).num_tokens == 5_000_000
    assert len(tokens.load("s3://bucket/shards/?.bin", storage_options=bucket)) == 800
    with pytest.raises(DataError, match="cannot be opened"):
        tokens.load("nothing://a/b.bin")


def test_text_records_come_from_a_server_too(server):
    records = open_records(f"{server.url}/text.jsonl")
    assert [record.text("text") for record in records.read()] == ["one", "two"]


def test_scattered_rows_are_fetched_at_once_and_no_more_than_them(server):
    rows = tokens.blocks(tokens.load(f"{server.url}/large.bin"), 512)
    server.latency, server.sent, server.most_active = 0.2, 0, 0
    rows.read(np.arange(32) * 300)
    assert server.most_active > 8
    assert server.sent == 32 * 513 * 2


@pytest.mark.parametrize("mixed", [False, True])
def test_a_block_shuffle_takes_few_requests(folder, server, mixed):
    def epoch(path):
        rows, order = tokens.blocks(tokens.load(path), 512), {"seed": 0, "shuffle_block": 64}
        if mixed:
            return list(
                jaxdata.loader(
                    jaxdata.mix(
                        {"a": rows, "b": rows}, {"a": 1, "b": 1}, size=2 * len(rows), **order
                    ),
                    32,
                )
            )
        return list(jaxdata.loader(rows, 32, **order))

    assert_same(epoch(f"{server.url}/large.bin"), epoch(folder / "large.bin"))
    assert server.requests.total() < 400 * (1 + mixed)  # For 9,765 rows an epoch.
    assert server.sent < (2 * 1.7 if mixed else 1.2) * 10_000_000


def first_batches(url, **options):
    rows = tokens.blocks(tokens.load(url, **options), 512)
    return list(islice(jaxdata.loader(rows, 64, seed=0, drop_remainder=True), 3))


def test_the_cache_serves_a_second_run_until_the_file_changes(tmp_path, cache):
    path = write_raw(tmp_path / "a.bin", np.arange(1_200_000) % 50_000)
    with serving(tmp_path) as server:
        url, options = f"{server.url}/a.bin", {"cache_bytes": 1 << 23}
        assert_same(first_batches(url, **options), first_batches(path))
        server.sent = 0
        assert_same(first_batches(url, **options), first_batches(path))
        assert server.sent < 10
        next((cache / "blocks").iterdir()).write_bytes(b"cut")
        assert_same(first_batches(url, **options), first_batches(path))
        os.utime(write_raw(path, np.arange(1_200_000) % 40_000), (0, 0))
        assert_same(first_batches(url, **options), first_batches(path))


@pytest.mark.parametrize("damage", ["a bit", "a checksum", "another block"])
def test_a_damaged_block_is_fetched_again(folder, server, cache, damage):
    file = find_file(f"{server.url}/large.bin", Access(cache_bytes=1 << 23))
    expected = (folder / "large.bin").read_bytes()[: 2 << 20]
    assert file.read(0, 2 << 20) == expected
    one, other = (cache / "blocks").iterdir()
    content = bytearray((other if damage == "another block" else one).read_bytes())
    content[-1] ^= damage == "a checksum"
    content[500_000] ^= damage == "a bit"
    one.write_bytes(content)
    server.requests.clear()
    for start in range(0, 2 << 20, 99_999):
        assert file.read(start, min(99_999, (2 << 20) - start)) == expected[start:][:99_999]
    assert server.requests.total() == 1


@pytest.mark.parametrize(
    "headers",
    [
        lambda: {"Retry-After": "25"},
        lambda: {"Retry-After": email.utils.formatdate(time.time() + 26, usegmt=True)},
        lambda: {"RateLimit": '"api";r=0;t=25'},
    ],
)
def test_a_429_is_waited_out(server, monkeypatch, headers):
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    server.fault = lambda path, number: None if number else headers()
    assert find_file(f"{server.url}/large.bin").size == 10_000_000
    assert 20 < max(waits) < 27


def test_a_long_wait_is_warned_of_and_an_endless_one_refused(server, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    server.fault = lambda path, number: None if number else {"Retry-After": "300"}
    with pytest.warns(DataWarning, match="limits the rate"):
        find_file(f"{server.url}/large.bin")
    server.fault = lambda *_: {"Retry-After": "86400"}
    with pytest.raises(DataError, match="large.bin cannot be read.*a wait of 86,400 s"):
        find_file(f"{server.url}/large.bin")


def test_a_file_that_changes_at_a_server_is_not_blended_or_cached(tmp_path, cache):
    def upload(value):
        os.utime(write_raw(tmp_path / "a.bin", np.full(4_000_000, value)), (value, value))

    upload(1)
    with serving(tmp_path) as server:
        url = f"{server.url}/a.bin"
        rows = tokens.blocks(tokens.load(url, cache_bytes=1 << 30), 128)
        upload(2)
        with pytest.raises(DataError, match="a.bin was rewritten"):
            rows[10_000]
        upload(1)
        assert rows[10_000]["input_ids"][0] == 1


def test_a_file_that_changes_in_a_bucket_is_not_blended(bucket):
    system, url = fsspec.filesystem("s3", **bucket), "s3://bucket/changing.bin"
    system.pipe(url, np.full(99, 1, "<u2").tobytes())
    rows = tokens.blocks(tokens.load(url, storage_options=bucket), 8)
    system.pipe(url, np.full(99, 2, "<u2").tobytes())
    with pytest.raises(DataError, match="changing.bin was rewritten"):
        rows[5]


def test_processes_share_one_capped_cache(folder, server, cache):
    code = """
import sys, numpy as np
from jaxdata._files.access import Access
from jaxdata._files.find import find_file
file, data = find_file(sys.argv[1], Access(cache_bytes=4 << 20)), open(sys.argv[2], "rb").read()
for start in np.random.default_rng(int(sys.argv[3])).integers(len(data), size=60).tolist():
    assert file.read(start, 70_000) == data[start : start + 70_000]
"""
    command = [sys.executable, "-W", "error::UserWarning", "-c", code, f"{server.url}/large.bin"]
    workers = [subprocess.Popen([*command, folder / "large.bin", seed]) for seed in "012"]
    assert [worker.wait(120) for worker in workers] == [0, 0, 0]
    assert 0 < sum(path.stat().st_size for path in (cache / "blocks").iterdir()) <= 4 << 20


def test_the_cache_forgets_what_was_used_longest_ago(tmp_path):
    blocks = BlockCache(str(tmp_path / "blocks"), 350)
    for age, name in enumerate("abc"):
        blocks.put(name, bytes(100))
        os.utime(tmp_path / "blocks" / name, (age, age))
    blocks.get("a", 100, 0, 1)
    blocks.put("d", bytes(100))
    assert sorted(os.listdir(tmp_path / "blocks")) == ["a", "c", "d"]
    (tmp_path / "file").touch()
    with pytest.warns(DataWarning, match="Reads go on without it"):
        BlockCache(str(tmp_path / "file/blocks"), 350).put("a", bytes(100))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("mmap", [True, False])
def test_local_files_can_be_read_without_mapping(folder, tmp_path, mmap):
    copy = shutil.copytree(folder / "shards", tmp_path / "copy")
    corpus = pickle.loads(pickle.dumps(tokens.load(copy, mmap=mmap)))
    assert_same(batches(corpus), batches(tokens.load(folder / "shards")))
    assert (str(copy) in Path("/proc/self/maps").read_text()) == mmap


@pytest.mark.parametrize("name", ["orbax", "a.safetensors", "a.pt"])
def test_checkpoints_go_to_a_bucket_and_come_from_one(bucket, tmp_path, name):
    arrays, url = {"a.w": np.arange(6.0).reshape(2, 3), "b": np.array(True)}, f"s3://bucket/{name}"
    checkpoints.write(arrays, url, storage_options=bucket)
    checkpoints.convert(url, f"{url}-again", verify=True, storage_options=bucket)
    assert_same(dict(checkpoints.read(f"{url}-again", storage_options=bucket)), arrays)
    with pytest.raises(DataError, match="exists"):
        checkpoints.write(arrays, url, storage_options=bucket)


def test_everything_that_reads_takes_storage_options(tmp_path):
    """The server refuses any request that comes without them."""

    class Private(Handler):
        def do_GET(self):
            return super().do_GET() if self.headers["X-Key"] == "secret" else self.answer(401)

    tokenizer, options = tiny_tokenizer(), {"storage_options": {"headers": {"X-Key": "secret"}}}
    shutil.copytree(DATA, tmp_path / "data")
    (tmp_path / "data/texts").mkdir()
    (tmp_path / "data/texts/a.txt").write_text("a cat\n" * 9)
    zoo_tokenizer = weights.fit(DATA / "rpg/zoo")
    corpora = iter(range(9))
    readers = {
        "texts": lambda path, **o: tokens.load(
            tokens.tokenize(path, tmp_path / str(next(corpora)), tokenizer, **o)
        ),
        "texts/*.txt": lambda path, **o: calibration.build(
            path, tokenizer, num_samples=2, length=4, **o
        ),
        "allamo/stream.bin": lambda path, **o: tokens.allamo(path, 4, **o),
        "calibration_v1.safetensors": calibration.load,
        "weight_tokenizer_v1.json": weights.load_tokenizer,
        "rpg/zoo/": weights.fit,
        "rpg/zoo/*.pth": lambda path, **o: weights.zoo(path, zoo_tokenizer, **o),
    }
    with serving(tmp_path / "data", handler=Private) as server:
        for path, read in readers.items():
            copy = pickle.loads(pickle.dumps(read(f"{server.url}/{path}", **options)))
            assert copy.fingerprint == read(f"{tmp_path}/data/{path}").fingerprint, path
            with pytest.raises(DataError, match="denied"):
                read(f"{server.url}/{path}")
        recipe = readers["texts/*.txt"](f"{server.url}/texts", **options).recipe
        assert "secret" not in str(recipe)
        assert calibration.rebuild(recipe, tokenizer=tokenizer, **options).recipe == recipe


def test_models_and_saved_files_go_to_a_bucket_and_come_back(bucket):
    options = {"storage_options": bucket}
    rows = calibration.load(DATA / "calibration_v1.safetensors")
    rows.save("s3://bucket/set", **options)
    assert calibration.load("s3://bucket/set", **options).checksum == rows.checksum
    fitted = weights.load_tokenizer(DATA / "weight_tokenizer_v1.json")
    fitted.save("s3://bucket/fitted", **options)
    assert weights.load_tokenizer("s3://bucket/fitted", **options).fingerprint == fitted.fingerprint
    with pytest.raises(OSError, match="s3://missing/set cannot be written") as error:
        rows.save("s3://missing/set", **options)
    assert error.value.filename == "s3://missing/set"

    sizes = {"vocab_size": 8, "n_embd": 4, "n_layer": 1, "n_head": 2, "n_positions": 3}
    shapes = {"wte.weight": (8, 4), "wpe.weight": (3, 4), "ln_f.weight": (4,), "ln_f.bias": (4,)}
    layer = {
        "ln_1": (4,),
        "ln_2": (4,),
        "attn.c_attn": (4, 12),
        "attn.c_proj": (4, 4),
        "mlp.c_fc": (4, 16),
        "mlp.c_proj": (16, 4),
    }
    for name, shape in layer.items():
        shapes |= {f"h.0.{name}.weight": shape, f"h.0.{name}.bias": shape[-1:]}
    state = {name: np.full(shape, 7, np.float32) for name, shape in shapes.items()}
    checkpoints.write(state, "s3://bucket/model/model.safetensors", **options)
    config = json.dumps({"model_type": "gpt2", **sizes}).encode()
    fsspec.filesystem("s3", **bucket).pipe("bucket/model/config.json", config)
    model = models.from_pretrained("s3://bucket/model", **options)
    np.testing.assert_array_equal(model.embed.embedding[...], state["wte.weight"])
