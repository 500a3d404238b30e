"""The hub's limits on requests, pushes during a run, and its cache when offline."""

import collections
import pickle
import shutil
import time

import numpy as np
import pytest

from jaxdata import DataError, DataWarning, checkpoints, tokens, weights
from jaxdata._files.find import find_file
from jaxdata._files.hub.file_system import forget_commits
from jaxdata._files.paths import match_glob
from tests import fake_hub
from tests.helpers import assert_same, documents_of, random_documents, write_megatron, write_raw
from tests.servers import Handler, serving

hub = pytest.importorskip("huggingface_hub")
URL = "hf://datasets/a/data"
ARRAYS = {"w": np.arange(4, dtype=np.float32)}


class Store(Handler):
    """Where the hub redirects to. It takes only the newest signature, and no token."""

    def do_GET(self):
        is_valid = self.path.endswith(self.server.hub.signature)
        super().do_GET() if is_valid and not self.headers["Authorization"] else self.answer(403)


@pytest.fixture
def data(tmp_path):
    (folder := tmp_path / "served/a/data").mkdir(parents=True)
    return folder


@pytest.fixture
def server(data, tmp_path, monkeypatch):
    served = tmp_path / "served"
    with fake_hub.serving_hub(served) as server, serving(served, handler=Store) as server.store:
        server.store.hub, server.signature = server, "?signature=1"
        fake_hub.connect(server, tmp_path, monkeypatch)
        yield server
        hub.close_session()


def asked(server):
    return collections.Counter(action for _, action, _, _ in server.log)


@pytest.mark.parametrize(
    ("path", "count"),
    [("train", 5), ("**/*.bin", 5), pytest.param("train/*.bin", 100, marks=pytest.mark.long)],
)
def test_many_shards_are_listed_once_and_each_file_is_resolved_once(server, data, path, count):
    (data / "train").mkdir()
    for number in range(count):
        write_megatron(data / f"train/{number}", random_documents(number, 2))
    corpus = tokens.load(f"{URL}/{path}")
    assert documents_of(corpus) == documents_of(tokens.load(data / "train"))
    assert corpus.fingerprint == tokens.load(data / "train").fingerprint
    counts = asked(server)
    assert counts.pop("tree") <= 2  # The folder, and the one that it is in.
    assert counts == {"revision": 1, "resolve": 2 * count}


def test_an_expired_address_is_renewed_once_for_all_threads(server, data):
    values = np.arange(2_000_000) % 50_000
    write_raw(data / "a.bin", values)
    rows, chosen = tokens.blocks(tokens.load(f"{URL}/a.bin"), 8), np.arange(40) * 6000
    for renewals in 1, 2:
        server.signature = f"?signature={renewals + 1}"
        assert rows.read(chosen)["input_ids"][:, 0].tolist() == values[chosen * 8].tolist()
        assert asked(server)["resolve"] == 1 + renewals
    server.store.fault = lambda *_: 403
    with pytest.raises(DataError, match="a.bin is denied"):
        rows[5]


def test_a_push_changes_nothing_that_is_open(server, data):
    server.store = None  # Unlike the real one, it does not keep files by their content.
    for name in "ab":
        write_raw(data / f"{name}.bin", [1] * 99)
    corpus = tokens.load(f"{URL}/a.bin")
    fake_hub.push(server, "a/data")
    for name in "ab":
        write_raw(data / f"{name}.bin", [2] * 99)
    assert documents_of(corpus) == documents_of(tokens.load(f"{URL}/b.bin")) == [[1] * 99]
    forget_commits()  # As in a worker that starts after the push.
    assert documents_of(pickle.loads(pickle.dumps(corpus))) == [[1] * 99]
    assert documents_of(tokens.load(f"{URL}/a.bin")) == [[2] * 99]
    assert documents_of(tokens.load(f"{URL}@{fake_hub.COMMIT}/a.bin")) == [[1] * 99]


@pytest.mark.parametrize("headers", [{"Retry-After": "25"}, {"RateLimit": '"api";r=0;t=25'}])
@pytest.mark.parametrize("action", ["revision", "tree", "resolve"])
@pytest.mark.parametrize("path", ["hf://a/data@main", "a/data@main"])
def test_a_429_is_waited_out(server, data, monkeypatch, path, action, headers):
    checkpoints.write(ARRAYS, data / "model.safetensors")
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    server.limit = lambda asked: asked == action and sum(waits) < 25 and headers
    assert_same(dict(checkpoints.read(path)), ARRAYS)
    assert 25 <= sum(waits) < 27


def test_a_new_connection_forgets_the_server_that_had_its_port(server, data, tmp_path, monkeypatch):
    write_raw(data / "a.bin", [1] * 99)
    tokens.load(f"{URL}/a.bin")
    first = asked(server)
    server.log.clear()
    fake_hub.connect(server, tmp_path, monkeypatch)
    tokens.load(f"{URL}/a.bin")
    assert asked(server) == first


def test_the_stand_in_names_the_commit_that_lacks_a_file(server):
    fake_hub.push(server, "a/data")
    for revision, commit in ("main", server.commit), (fake_hub.COMMIT, fake_hub.COMMIT):
        reply = hub.get_session().head(hub.hf_hub_url("a/data", "no.json", revision=revision))
        assert (reply.status_code, reply.headers["X-Repo-Commit"]) == (404, commit)


def test_a_listing_that_fails_is_not_taken_for_empty(server, data, quick_retries):
    write_raw(data / "a.bin", [1])
    server.limit = lambda action: action == "tree" and {"Retry-After": "1"}
    with pytest.raises(DataError, match="cannot be read.*429"):
        match_glob(f"{URL}/*.bin")


def test_wrong_addresses_and_tokens(server, data):
    write_raw(data / "a.bin", [1] * 99)
    shutil.copytree(data, data.parent / "gated")
    for url, message in {
        f"{URL}/b.bin": "does not exist",
        f"{URL}/no/b.bin": "does not exist",
        f"{URL}@v9/a.bin": "does not exist",
        "hf://datasets/a/no/a.bin": "does not exist",
        "hf://datasets/a/gated/a.bin": "denied",
        "hf://datasets/a": "is in no repository",
    }.items():
        with pytest.raises(DataError, match=message):
            tokens.load(url)
    corpus = tokens.load("hf://datasets/a/gated/a.bin", storage_options={"token": "hf_secret"})
    assert documents_of(corpus) == [[1] * 99]
    assert find_file(f"{URL}@v1/a.bin").path == f"{URL}@{fake_hub.COMMIT}/a.bin"


def test_a_converted_checkpoint_and_a_zoo_take_few_listings(server, data):
    arrays = {f"w{number}": ARRAYS["w"] for number in range(20)}
    for name in "12":
        checkpoints.write(arrays, data / name)
    assert_same(dict(checkpoints.read(f"{URL}/1")), arrays)
    assert asked(server)["tree"] <= 3
    assert weights.fit(URL).fingerprint == weights.fit(data).fingerprint


@pytest.mark.parametrize("name", ["model.safetensors", "model.fp16.safetensors"])
def test_offline_a_model_loads_from_a_cache_that_lacks_other_files(server, data, monkeypatch, name):
    """As transformers leaves it: with the list of all files, and only those that it needed."""
    for each in "model.safetensors", "model.fp16.safetensors":
        checkpoints.write(ARRAYS, data / each)
    for each in "config.json", "tokenizer.json":
        (data / each).write_text("{}")
    hub.snapshot_download("a/data", allow_patterns=["config.json", name])
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    if "fp16" in name:
        with pytest.warns(DataWarning, match=f"The cached {name} is read"):
            found = checkpoints.read("a/data")
    else:
        found = checkpoints.read("a/data")
    assert found.file.name == name
    assert_same(dict(found), ARRAYS)


def test_offline_weights_that_are_not_cached_are_named(server, data, monkeypatch):
    checkpoints.write(ARRAYS, data / "model.safetensors")
    (data / "config.json").write_text("{}")
    hub.snapshot_download("a/data", allow_patterns="config.json")
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(DataError, match="model.safetensors of a/data is not cached"):
        checkpoints.read("a/data")


@pytest.mark.long
def test_offline_a_model_that_transformers_cached_loads(server, data, monkeypatch):
    pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 8, "n_embd": 4, "n_layer": 1, "n_head": 1, "n_positions": 4}
    model = transformers.GPT2Model(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    model.save_pretrained(data, max_shard_size="1KB")
    (data / "tokenizer.json").write_text("{}")
    transformers.GPT2Model.from_pretrained("a/data")
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    found = checkpoints.read("a/data")
    np.testing.assert_array_equal(found["wte.weight"], model.wte.weight.detach())
