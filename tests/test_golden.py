"""What users' saved positions stand for. A failure here breaks their runs: fix the code."""

import json

import numpy as np
import pytest

import jaxdata
from jaxdata import calibration, tokens
from jaxdata._loading.order import Order
from jaxdata._util.fingerprint import fingerprint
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


def test_packing_plan():
    corpus = tokens.from_arrays([[number] * (2 + number * 7 % 23) for number in range(40)])
    rows = tokens.pack(corpus, 16, group_size=25)
    documents = [
        row["input_ids"][(row["positions"] == 0) & (row["segment_ids"] > 0)] for row in rows
    ]
    assert " ".join("+".join(map(str, each)) for each in documents[:18]) == (
        "6 16 22 18+6 19 21+3 15+9 17+7+10+22+23 1+24 9 12 13 2+0 11+13 5+20 14+4+19 3 8+16"
    )
    assert fingerprint(every_row(rows)) == "e6c38b27f65b1cf0d078055226789a07"
    assert rows.fingerprint == "f04636c99b950c5bc65a4eb997b7d47e"


def test_mixture_schedule():
    parts = {"a": Numbers(5), "b": Numbers(7), "c": Numbers(3)}
    stages = [(0, {"a": 5, "b": 3, "c": 2}), (7, {"a": 1, "c": 1.5})]
    mixture = jaxdata.mix(parts, stages, size=10**13, seed=1)
    rows = mixture.read([*range(14), 10**12])
    assert rows["source_id"].tolist() == [0, 1, 0, 2, 0, 1, 0, 2, 2, 0, 2, 0, 2, 2, 2]
    assert rows["index"].tolist() == [1, 5, 0, 1, 4, 0, 3, 2, 0, 2, 2, 0, 1, 0, 1]
    assert mixture.fingerprint_before(8) == "f763c20f808effa975c3f84ddaa0e197"


def test_a_version_1_corpus_keeps_its_fingerprint_however_it_is_named():
    folder = DATA / "corpus_v1"
    for paths in (folder, folder / "*", sorted(folder.iterdir())):
        assert tokens.load(paths).fingerprint == "d26b327e1e714b8b2e5e129e0b17836f"


def test_block_shuffle():
    positions = np.array([0, 1, 2, 320, 9999, 10_006, 10_007, 10**12])
    expected = [2622, 4186, 3482, 5534, 2704, 2404, 9517, 5865]
    assert Order(10_007, 5, 10).indices(positions).tolist() == expected


def test_zoo_fingerprint():
    tokenizer = jaxdata.weights.load_tokenizer(DATA / "weight_tokenizer_v1.json")
    source = jaxdata.weights.zoo(DATA / "rpg/zoo", tokenizer, window=5)
    assert source.fingerprint == "c512b625264977f9cb335374bb0d0341"


@pytest.mark.parametrize(
    ("strategy", "options", "expected"),
    [
        ("concat", {}, [[2463, 2464, 2465, 3108, 3109, 3110], [963, 964, 965, 7020, 7021, 7022]]),
        (
            "windows",
            {},
            [[5955, 5956, 7730, 7731, 1708, 1709], [4122, 4123, 7535, 7536, 1546, 1547]],
        ),
        (
            "windows",
            {"min_length": 2},
            [[2464, 2465, 3109, 3110, 3382, 3383], [964, 965, 7021, 7022, 5350, 5351]],
        ),
        (
            "documents",
            {},
            [[2463, 2464, 3108, 3109, 3381, 3382], [963, 964, 7020, 7021, 5349, 5350]],
        ),
    ],
)
def test_calibration_samples(strategy, options, expected):
    library = pytest.importorskip("tokenizers")
    numbers = library.Tokenizer(library.models.WordLevel({str(n): n for n in range(9000)}, "0"))
    numbers.pre_tokenizer = library.pre_tokenizers.Whitespace()
    texts = [f"{n} {n + 1} {n + 2}" for n in range(0, 9000, 3)]
    for data, ids in zip([texts, iter(texts)], expected, strict=True):
        rows = calibration.build(
            data, numbers, num_samples=3, length=2, strategy=strategy, **options
        )
        assert every_row(rows)["input_ids"].ravel().tolist() == ids


def test_a_calibration_set_of_version_1_opens():
    rows = calibration.load(DATA / "calibration_v1.safetensors")
    assert rows.checksum == "5217bda01b3fc5cdbda6f3e22811be16d28f96fef640936845c6ed03fc5bb2a8"
    assert (len(rows), rows.fingerprint) == (10, "da0bc37d93662c39bd10a20193adc303")


def test_split_by_group():
    _, held = jaxdata.split(Numbers(30), 6, seed=3, groups=np.arange(30) // 3)
    assert every_row(held)["index"].tolist() == [9, 10, 11, 18, 19, 20]


def test_bucket_order():
    data = {"ids": [[n] * (1 + n * 5 % 8) for n in range(1, 15)]}
    rows = jaxdata.bucketed(data, [2, 4, 8], group=4, seed=1, epochs=2)
    batches = [batch["ids"] for batch in jaxdata.loader(rows, 4)]
    assert (
        " ".join(f"{'+'.join(map(str, each[:, 0]))}/{each.shape[1]}" for each in batches)
        == "14+11+9+4/8 2+10+12+3/8 5+13+8+7/4 1+6+14+6/8 8+5+13+2/4 4+3+11+1/8 7+10+12+9/8"
    )
    assert rows.fingerprint == "dda6d890b5d727d73d3ccba4abddb6df"


def test_the_random_bits_of_transforms():
    """NumPy keeps a bit generator's stream, though not what each distribution makes of it."""

    def draw(_row, rng):
        return {"bits": rng.bit_generator.random_raw() % 1000}

    (batch,) = jaxdata.loader({"x": np.arange(3)}, 6, seed=5, epochs=2, transform=draw)
    assert batch["bits"].tolist() == [963, 550, 329, 767, 514, 795]


def test_data_set_fingerprints():
    found = {
        each.name: jaxdata.as_source(each).fingerprint for each in (DATA / "data_sets").iterdir()
    }
    arrays = {"ids": [[1, 2], [3]], "label": np.arange(2)}
    found |= {
        "arrays": jaxdata.as_source(arrays).fingerprint,
        "padded": jaxdata.padded(arrays, 2).fingerprint,
    }
    assert found == {
        "a.array_record": "9aa7ae18f9a0c2e37c981aafd4c61467",
        "a.arrow": "676adb3875288a3bf4ea24a7c3607005",
        "a.npz": "779bb48a00486874fdaa91404ffeb451",
        "a.parquet": "b14c3f54dca4de62f9503f2f34e66a74",
        "a.tar": "9919426fd28162fd2f29ae2c6d2435e9",
        "photos": "8f0150b1ca225e60fc528be7ba46a9a2",
        "arrays": "9dea67fa0a10cd3c62459afc50011eed",
        "padded": "923f89f3008d1f2a0df850639296faf1",
    }


def test_interleaved_blocks():
    positions = np.array([0, 1, 8, 320, 9999, 10_006, 10_007, 10**12])
    expected = [9247, 8207, 9246, 6641, 2404, 3209, 3517, 5428]
    assert Order(10_007, 5, 10, 8).indices(positions).tolist() == expected
