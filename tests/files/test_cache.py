import numpy as np
import pytest

from jaxdata import DataWarning
from jaxdata._files.atomic import atomic_write
from jaxdata._files.cache import cached_integers


def test_built_once_and_again_if_the_file_is_cut(cache):
    calls = []

    def build():
        calls.append(1)
        return [np.arange(3), np.arange(0), np.array([7], np.int32)]

    assert cached_integers("a/b", build).tolist() == [0, 1, 2, 7]
    assert cached_integers("a/b", build).tolist() == [0, 1, 2, 7]
    assert len(calls) == 1
    (cache / "a/b").write_bytes((cache / "a/b").read_bytes()[8:])
    assert cached_integers("a/b", build).tolist() == [0, 1, 2, 7]
    assert len(calls) == 2


def test_an_unwritable_cache_warns_and_still_gives_the_result(cache):
    (cache / "a").touch()
    with pytest.warns(DataWarning, match="JAXDATA_CACHE"):
        assert cached_integers("a/b", lambda: [np.arange(2)]).tolist() == [0, 1]


def test_a_failed_write_leaves_the_old_file(tmp_path):
    def fail():
        with atomic_write(tmp_path / "a") as stream:
            stream.write(b"new")
            raise KeyboardInterrupt

    (tmp_path / "a").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        fail()
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a", "old")]
