import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

from jaxdata import DataError, DataWarning, pythia
from tests import fake_hub
from tests.pythia.runs import DENSE, tensors, write_run
from tests.servers import serving
from tests.sizes import shrink

hub = pytest.importorskip("huggingface_hub")
SIZES = {"width": 160, "depth": 12}
PATH = "models/70m/checkpoint_{}/checkpoint_weights.pickle"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    write_run(folder / "someone/run", steps=[0, 1, 2], gradients=False, **SIZES)
    write_run(folder / "someone/gated", steps=[0], gradients=False)
    return folder


@pytest.fixture
def server(folder, tmp_path, monkeypatch, quick_retries):
    with fake_hub.serving_hub(folder) as server:
        template = hub.constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(
            hub.constants.ENDPOINT, server.url
        )
        monkeypatch.setattr(hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(hub.constants, "ENDPOINT", server.url)
        monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "hf_dummy")
        yield server
    hub.close_session()


def weights(root="someone/run", **options):
    return pythia.metrics("weights", "70m", root=root, **options)


def expected(*steps):
    return [tensors("weights", step, **SIZES)[DENSE] for step in steps]


def test_a_new_process_reads_from_the_hub(server, tmp_path):
    """There, none of huggingface_hub's lazy modules has been imported yet."""
    code = f"""from jaxdata import pythia
print(pythia.metrics("weights", "70m", root="someone/run").get(1, {DENSE!r}).shape)"""
    variables = os.environ | fake_hub.environment(server, tmp_path)
    run = subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True)
    assert run.stdout.strip() == b"(160, 160)", run.stderr.decode()


def test_only_the_chosen_files_and_ranges_are_requested(server, folder):
    np.testing.assert_array_equal(
        weights(steps=[0, 2], revision="v1").across(DENSE), expected(0, 2)
    )
    assert {path for _, action, path, _ in server.log if action == "resolve"} == {
        PATH.format(0),
        PATH.format(2),
    }
    assert not any("checkpoint_1" in path for _, _, path, _ in server.log)
    headers = 2 * 40 * 4096
    assert (
        server.sent
        < 2 * 160 * 160 * 4 + headers
        < (folder / "someone/run" / PATH.format(0)).stat().st_size / 15
    )


def test_headers_are_prefetched_and_the_hub_is_asked_once_a_file(server, folder):
    with serving(folder, latency=0.05) as server.store:
        np.testing.assert_array_equal(weights(steps=1).get(1, DENSE), *expected(1))
        assert server.store.most_active > 2
        expiry = max(server.store.requests.values())
        server.store.fault = lambda path, number: 403 if number == expiry + 1 else None
        assert sum(action == "resolve" for _, action, _, _ in server.log) == 1
        np.testing.assert_array_equal(weights(steps=1).get(1, DENSE), *expected(1))
        assert sum(action == "resolve" for _, action, _, _ in server.log) == 2


@pytest.mark.parametrize("fault", ["hang up", "short", "wrong range", "ignore range", 503, 429])
def test_passing_faults_are_retried(server, fault):
    server.fault = lambda path, number: fault if number % 9 == 1 else None
    np.testing.assert_array_equal(weights(steps=1).get(1, DENSE), *expected(1))


@pytest.mark.parametrize(
    ("fault", "message"), [(404, "is gone"), ("hang up", "cannot be read.*peer closed")]
)
def test_lasting_faults_name_the_file(server, fault, message):
    source = weights()
    server.fault = lambda path, number: fault
    with pytest.raises(DataError, match=f"{PATH.format(2)} .*{message}"):
        source.get(2, DENSE)


def test_names_revisions_and_tokens(server, monkeypatch):
    for root, message in {
        "someone/missing": "has no data set someone/missing",
        "someone/run@v9": "revision 'v9'",
        "someone/gated": "refuses someone/gated.*hf auth login",
    }.items():
        with pytest.raises(DataError, match=message):
            weights(root)
    assert len(weights("someone/gated", storage_options={"token": "hf_secret"})) == 6
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    assert weights("hf://datasets/someone/gated")[0]["data"].shape == (12, 4)


def test_the_hubs_cache_is_filled_and_used_also_offline(server, monkeypatch):
    weights(steps=1, download=True)
    assert pythia.evals("70m", root="someone/run").read([2])["ppl"] == [2.5]
    server.log.clear()
    copy = pickle.loads(pickle.dumps(weights(steps=1)))
    np.testing.assert_array_equal(copy.get(1, DENSE), *expected(1))
    assert not any(action == "resolve" for _, action, _, _ in server.log)
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.warns(DataWarning, match="out of reach"):
        assert weights().steps == [1]
    with pytest.raises(DataError, match="not cached"):
        weights("someone/gated")


def test_a_long_transfer_says_its_size(server, monkeypatch, capsys):
    shrink(monkeypatch, long_transfer=300_000)
    weights().across(DENSE)
    assert capsys.readouterr().err == "Fetching 307.2 kB\n"


@pytest.mark.parametrize("use", ["across", "to_dataset", "convert"])
def test_the_size_counts_whole_files_that_are_downloaded(server, folder, tmp_path, use):
    source, seen = weights(layers=DENSE, download=True), []
    argument = DENSE if use == "across" else tmp_path / "out"
    getattr(source, use)(argument, progress=lambda *both: seen.append(both))
    total = source.nbytes + 2 * (folder / "someone/run" / PATH.format(1)).stat().st_size
    assert (seen[0], seen[-1]) == ((0, total), (total, total))


def test_buckets_and_web_servers(folder):
    import fsspec

    fsspec.filesystem("memory").put(str(folder / "someone/gated"), "/run", recursive=True)
    local = weights(folder / "someone/gated")
    with serving(folder) as server:
        for root in "memory://run", f"{server.url}/someone/gated":
            assert weights(root).fingerprint == local.fingerprint
            assert pythia.evals("70m", root=root).steps == [0]


def test_a_local_folder_of_the_owners_name_does_not_hide_the_hub(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "someone").mkdir()
    assert weights().steps == [0, 1, 2]
    write_run(tmp_path / "someone/run", steps=[7], gradients=False)
    assert weights().steps == [7]
    assert weights("hf://datasets/someone/run").steps == [0, 1, 2]


def test_one_dropped_connection_is_not_taken_for_being_offline(server):
    weights(steps=1, download=True)
    server.hang_ups = 1
    assert weights().steps == [0, 1, 2]
