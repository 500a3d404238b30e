"""What users' saved positions stand for. A failure here breaks their runs: mend the code."""

import json

import numpy as np
import pytest

import jaxdata
from jaxdata import tokens
from jaxdata.loading.order import Order
from tests.helpers import DATA, Numbers, every_row, write_raw


@pytest.mark.parametrize(
    ("size", "seed", "position", "expected"),
    [
        (5, 0, 0, [1, 2, 4, 3, 0, 2, 4, 0]),
        (4096, 1, 0, [327, 1220, 3867, 2409, 722, 2941, 762, 2425]),
        (65537, 0, 0, [48, 13918, 49392, 10491, 42242, 13616, 9210, 28733]),
        (65537, 0, 65533, [20041, 24898, 57256, 59407, 29916, 11139, 43863, 36914]),
        (
            1000000000000,
            42,
            1000000000000000,
            [
                821718897742,
                86498631012,
                629468436293,
                180421226809,
                23375537314,
                33966696504,
                548064932338,
                914203689451,
            ],
        ),
    ],
)
def test_order(size, seed, position, expected):
    assert Order(size, seed).indices(np.arange(position, position + 8)).tolist() == expected


def test_split():
    _, held = jaxdata.split(Numbers(100), 5, seed=3)
    assert every_row(held)["index"].tolist() == [8, 23, 40, 75, 89]


def test_a_version_1_state_continues():
    rows = tokens.blocks(tokens.load(DATA / "tokens/small.megatron"), 8)
    batches = iter(jaxdata.loader(rows, 4, seed=7, epochs=None))
    batches.set_state(json.loads((DATA / "loader_state_v1.json").read_text()))
    assert next(batches)["input_ids"][:, 0].tolist() == [38546, 33771, 4040, 12795]


def test_fingerprints(tmp_path):
    sampled = tokens.load(write_raw(tmp_path / "a.bin", np.arange(60_000)), eos_id=7)
    megatron = tokens.load(DATA / "tokens/large.megatron")
    fingerprints = [
        tokens.blocks(sampled, 8, segments=True).fingerprint,
        tokens.load(DATA / "tokens/small.ds").fingerprint,
        tokens.blocks(jaxdata.split(megatron, 2)[0], 8).fingerprint,
        jaxdata.attach(jaxdata.select([{"x": 1}, {"x": 2}], [1]), name=["a"]).fingerprint,
    ]
    assert fingerprints == [
        "2c4d614de1542f2921e737896a33ea2b",
        "2f148013868db0ecc1cb1210627b000d",
        "1e33bb621b7e518bcce300fc0dccd1d7",
        "9bf9750e541b9cb24da7c65cf6b49f7a",
    ]
