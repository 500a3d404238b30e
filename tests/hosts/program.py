"""What each host runs. To put a new source under test on many hosts, add it to `SOURCES`."""

import json
import sys
import warnings
from functools import cache, partial
from itertools import islice
from pathlib import Path

import jax
import numpy as np
from flax import nnx
from jax.experimental.multihost_utils import sync_global_devices
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxdata
from jaxdata import calibration, checkpoints, tokens, weights
from jaxdata._demo.hosts import join_hosts
from jaxdata._util.fingerprint import fingerprint
from tests.helpers import DATA, BytesRead, Numbers
from tests.sources.files import COLUMNS, COUNT, FILES, table

BATCH, LENGTH, STEPS = 8, 16, 3


def corpus_in(folder):
    return tokens.load(folder / "tokens.bin")


def packed_mixture(corpus):
    parts = {"a": tokens.pack(corpus, LENGTH), "b": tokens.blocks(corpus, LENGTH, segments=True)}
    return jaxdata.mix(parts, {"a": 2, "b": 1}, size=20)


def zoo_windows():
    tokenizer = weights.load_tokenizer(DATA / "weight_tokenizer_v1.json", fill_value=0)
    return weights.zoo(DATA / "rpg/zoo", tokenizer, window=2)


def ragged_rows():
    return {"ids": [[n] * (1 + n * 5 % 8) for n in range(COUNT)], "label": np.arange(COUNT)}


def add_noise(row, rng):
    return {"x": row["x"] + rng.normal(size=3), "more": {"label": row["label"]}}


def pad_to_longest(rows):
    longest = max(len(row["ids"]) for row in rows)
    ids = [np.pad(row["ids"], (0, longest + longest % 2 - len(row["ids"]))) for row in rows]
    return {"ids": np.stack(ids)}


def refuse_some(row, _rng):
    assert row["label"] % 5
    return row


def parse_record(row, _rng):
    return {"number": int(row["record"][7:])}


def write_data_sets(folder):
    for name in ON_DISK:
        (folder / name).mkdir()
        FILES[name][0](folder / name)


def on_disk(name, folder):
    folder = folder / name
    if name == "tars":
        return jaxdata.as_source(folder, columns=["png", "cls"]), {"seed": 0, "threads": 2}
    transform = parse_record if name == "array_record" else None
    return folder / "saved" if name == "save_to_disk" else folder, {
        "seed": 0,
        "transform": transform,
    }


ON_DISK = [
    "parquet",
    "arrow file",
    "save_to_disk",
    "npz",
    "array_record",
    "tars",
    "image folder",
    "image table",
]
# Given the test's folder, each gives a source and the loader's options.
SOURCES = {
    **{name: partial(on_disk, name) for name in ON_DISK},
    "arrays": lambda _: (COLUMNS, {"seed": 0}),
    "table": lambda _: (table(), {"seed": 0}),
    "list of pairs": lambda _: (list(zip(*COLUMNS.values(), strict=True)), {"seed": 0}),
    "padded": lambda _: (jaxdata.padded(ragged_rows(), 8), {"seed": 0}),
    "bucketed": lambda _: (jaxdata.bucketed(ragged_rows(), [4, 8], group=BATCH), {}),
    "collate": lambda _: (ragged_rows(), {"seed": 0, "collate": pad_to_longest}),
    "skipped rows": lambda _: (COLUMNS, {"transform": refuse_some, "on_error": "skip"}),
    "threads": lambda _: (COLUMNS, {"seed": 0, "transform": add_noise, "threads": 2}),
    "processes": lambda _: (COLUMNS, {"seed": 0, "transform": add_noise, "processes": 1}),
    "blocks": lambda folder: (tokens.blocks(corpus_in(folder), LENGTH), {"seed": 0}),
    "block shuffle": lambda folder: (
        tokens.blocks(corpus_in(folder), LENGTH),
        {"seed": 0, "shuffle_block": 2},
    ),
    "microbatches": lambda folder: (
        tokens.pack(corpus_in(folder), LENGTH),
        {"seed": 0, "microbatches": 2},
    ),
    "calibration": lambda _: (calibration.load(DATA / "calibration_v1.safetensors"), {"seed": 0}),
    "zoo": lambda _: (zoo_windows(), {"seed": 0}),
    "packed mixture": lambda folder: (packed_mixture(corpus_in(folder)), {}),
}
OF_TOKENS = {"blocks", "block shuffle", "microbatches", "calibration", "zoo", "packed mixture"}
HAVE_ODD_WIDTH = {*ON_DISK[:4], "arrays", "table", "list of pairs", "skipped rows", "threads"}
# The devices, by (data, model), and the spec. On two hosts, the first has devices 0 and 1.
LAYOUTS = {
    "data parallel": ([[0], [1], [2], [3]], P("data")),
    "scattered": ([[0], [2], [1], [3]], P("data")),
    "replicas across hosts": ([[0, 2], [1, 3]], P("data")),
    "sequence sharded": ([[0, 1], [2, 3]], P("data", "model")),
    "sequence across hosts": ([[0, 2], [1, 3]], P("data", "model")),
}


def layouts_for(name):
    if name == "processes":  # Each takes a second to start.
        return ["scattered"]
    if name in HAVE_ODD_WIDTH:
        return ["scattered", "replicas across hosts"]
    return list(LAYOUTS) if name in OF_TOKENS else ["scattered", "sequence across hosts"]


def sharding_of(layout):
    order, spec = LAYOUTS[layout]
    return NamedSharding(Mesh(np.array(jax.devices())[np.array(order)], ("data", "model")), spec)


@cache
def replicator(mesh):
    """One for each mesh, so that it compiles once for each shape."""
    replicate = jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, P()))
    return lambda batches: list(map(replicate, batches))


def digests(folder, name, sharding=None):
    source, options = SOURCES[name](folder)
    batches = iter(jaxdata.loader(source, BATCH, sharding=sharding, **options))
    with warnings.catch_warnings(action="ignore", category=jaxdata.DataWarning):  # Skipped rows.
        found = list(islice(batches, STEPS))
    if sharding:
        found = replicator(sharding.mesh)(found)
    found = jax.tree.map(lambda x: np.asarray(x, jax.dtypes.canonicalize_dtype(x.dtype)), found)
    return [fingerprint(found), batches.get_state()]


def shards_by_key(shardings):
    """Whether each local shard is right, where the keys give a host different rows."""
    by_key = {"x": shardings["replicas across hosts"], "label": shardings["scattered"]}
    expected = next(iter(jaxdata.loader(COLUMNS, BATCH, seed=0)))
    batch = next(iter(jaxdata.loader(COLUMNS, BATCH, seed=0, sharding=by_key)))
    shards = [(key, shard) for key in by_key for shard in batch[key].addressable_shards]
    return [np.array_equal(shard.data, expected[key][shard.index]) for key, shard in shards]


def rows_read(sharding):
    source = Numbers(2 * BATCH)
    list(jaxdata.loader(source, BATCH, sharding=sharding))
    return np.concatenate(source.reads).tolist()


def evaluation(corpus, sharding):
    """The steps taken, and the count and the sum of all targets."""

    @jax.jit(out_shardings=sharding.update(spec=P()))
    def totals(batch):
        counted = batch["target_ids"] != -100
        return counted.sum(), batch["target_ids"].sum(where=counted)

    rows = tokens.blocks(corpus, LENGTH, tail="pad")
    each = [jax.device_get(totals(batch)) for batch in jaxdata.loader(rows, 64, sharding=sharding)]
    return [len(each), *np.sum(each, axis=0).tolist()]


def disagreements(corpus, sharding):
    """What each host is told when the last one differs."""
    odd = jax.process_index() == jax.process_count() - 1
    rows, messages = tokens.blocks(corpus, LENGTH), {}
    other = tokens.blocks(tokens.from_arrays([np.arange(corpus.num_tokens)]), LENGTH)
    for case in ("data", "seed", "batch size", "position", "absent"):
        wrong = case if odd else None
        dataset = jaxdata.loader(
            other if wrong == "data" else rows,
            16 if wrong == "batch size" else 8,
            seed=1 if wrong == "seed" else 0,
            sharding=sharding,
            host_timeout=0.2 if case == "absent" else 120,
        )
        batches = iter(dataset)
        if wrong == "position":
            batches.set_state(batches.get_state() | {"rows": 8})
        sync_global_devices(case)
        try:
            if wrong != "absent":
                next(batches)
        except jaxdata.DataError as error:
            messages[case] = str(error)
    sync_global_devices("all have given up")
    if odd:
        next(batches)
    sync_global_devices("the absent host has come")
    if not odd:
        next(batches)  # Trying again works.
    return messages


def restored(folder, sharding):
    """Restores a kernel in four column blocks, and exports it. Returns the bytes read for it."""
    like = nnx.eval_shape(lambda: nnx.Linear(2048, 64, use_bias=False, rngs=nnx.Rngs(0)))
    by_column = sharding.update(spec=P(None, "data"))
    like.kernel.set_value(jax.ShapeDtypeStruct((2048, 64), np.float32, sharding=by_column))
    checkpoint = checkpoints.read(folder / "linear.safetensors")
    checkpoints.restore(checkpoint, like)  # So that no import is counted.
    with BytesRead() as read:
        model = checkpoints.restore(checkpoint, like)
    assert model.kernel[...].sharding == by_column
    checkpoints.export(model, folder / "exported.safetensors")
    return read.count


def main(folder):
    join_hosts()
    corpus = corpus_in(folder)
    shardings = {layout: sharding_of(layout) for layout in LAYOUTS}
    report = {
        "batches": {
            name: {layout: digests(folder, name, shardings[layout]) for layout in layouts_for(name)}
            for name in SOURCES
        },
        "by key": shards_by_key(shardings),
        "rows read": {layout: rows_read(each) for layout, each in shardings.items()},
        "evaluation": {layout: evaluation(corpus, each) for layout, each in shardings.items()},
        "restored bytes": restored(folder, shardings["scattered"]),
        "disagreements": disagreements(corpus, shardings["data parallel"]),
    }
    (folder / f"{jax.process_index()}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
