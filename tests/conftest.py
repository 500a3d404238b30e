import os
import time

import jax
import pytest
from hypothesis import HealthCheck, settings

from tests.sizes import shrink

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "warn")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ["JAXDATA_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def quick_compiling(request):
    """Compiling takes most of a small test's time. Long tests compile as users' programs do."""
    is_small = not any(map(request.node.get_closest_marker, ("long", "hub")))
    jax.config.update("jax_disable_most_optimizations", is_small)


@pytest.fixture
def cache(tmp_path_factory, monkeypatch):
    """An empty cache folder, in which even small corpora are cached."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("JAXDATA_CACHE", str(folder))
    shrink(monkeypatch, cached_from=0)
    return folder


@pytest.fixture
def quick_retries(monkeypatch):
    """Cuts every wait of more than 50 ms to a hundredth, ours and the clients' alike."""
    sleep = time.sleep
    monkeypatch.setattr(
        time, "sleep", lambda seconds: sleep(seconds / 100 if seconds > 0.05 else seconds)
    )


@pytest.fixture
def command(capsys):
    """Runs `jaxdata` in this process. Returns its exit status, output and errors."""
    from jaxdata.cli import main

    def run(*arguments):
        with pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
        return stopped.value.code, *capsys.readouterr()

    return run
