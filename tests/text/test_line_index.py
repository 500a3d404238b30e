import gzip
import json
import os

import numpy as np
import pytest

from jaxdata import DataError
from jaxdata._text.records.opening import open_records
from tests.sizes import shrink

LINES = {
    ".txt": ["a", " b\t", "é" * 40, "", " ", "\u3000", "\ufeffc", "x" * 300],
    ".jsonl": ['{"a": 1}', '{"a": {"b": "}"}}', "", json.dumps({"a": "x" * 300})],
}
ODD = ['{"a": 1}{"a": 2}', '{"a": 1} {"a": 2}', '{"a":\n2}', '{"a": 1}\r{"a": 2}', "\ufeff", " "]


@pytest.mark.parametrize("seed", range(40))
def test_picking_agrees_with_reading_across_every_border(tmp_path, monkeypatch, cache, seed):
    rng = np.random.default_rng(seed)
    sizes = {"line_block": int(rng.integers(8, 200)), "line_stretch": int(rng.integers(1, 99))}
    shrink(monkeypatch, **sizes, lines_cached_from=0)
    suffix = list(LINES)[seed % 2]
    lines = rng.choice(LINES[suffix], 200).tolist()
    if is_odd := rng.random() < 0.4:
        lines.insert(rng.integers(200), str(rng.choice(ODD)))
    text = "\ufeff" * rng.integers(2) + str(rng.choice(["\n", "\r\n"])).join(lines)
    data, is_packed = text.encode(), seed % 5 == 0
    path = tmp_path / f"a{suffix}{'.gz' * is_packed}"
    path.write_bytes(gzip.compress(data) if is_packed else data)
    expected = [record[:3] for record in open_records(path).read()]
    for share in 0.05, 1:  # The second time, the index is the cached one.
        records = open_records(path)
        assert records.count == len(expected)
        ordinals = np.flatnonzero(rng.random(len(expected)) < share)
        assert [record[:3] for record in records.pick(ordinals)] == [expected[i] for i in ordinals]
    assert is_odd or len(list(cache.glob("lines/*"))) == 1


def test_a_picked_line_has_the_values_that_json_gives(tmp_path):
    numbers = ["-0", "-0.0", "1E2", "1e999", "1e-999", "NaN", "-Infinity", "0.1", "1" * 400]
    numbers += [str(sign * (2**64 + step)) for sign in (1, -1) for step in (-1, 0, 2**60)]
    texts = [r'"\ud83d"', r'"\ud83d\ude00"', r'"\u0000"', '{"b": 1, "c": 2, "b": 3}']
    lines = [f'{{"a": {value}}}' for value in numbers + texts]
    (path := tmp_path / "a.jsonl").write_text("\n".join(lines))
    picked = open_records(path).pick(np.arange(len(lines)))
    assert [repr(record.fields) for record in picked] == [repr(json.loads(line)) for line in lines]


def test_a_cached_index_is_not_used_for_another_version(tmp_path, monkeypatch, cache):
    shrink(monkeypatch, lines_cached_from=0)
    (path := tmp_path / "a.txt").write_text("ab\n" * 100)
    before, stale = path.stat(), open_records(path)
    assert stale.count == 100
    path.write_text("a\n" * 150)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert open_records(path).count == 150
    with pytest.raises(DataError, match="was rewritten"):
        list(stale.pick(np.arange(3)))
