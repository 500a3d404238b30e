"""Megatron's order

A million log-normal documents (median 300 tokens, sigma 1) in the page cache, for two and a half
epochs of rows of 2048, beside megatron-core. Planning starts from an empty cache. Reading takes
4,096 rows in batches of 32; megatron-core builds no attention mask, and runs with no workers.
"""

import os
import shutil
import tempfile
import types
import warnings
from pathlib import Path

import numpy as np
from harness import headline, print_table, race

import jaxdata
from jaxdata import tokens
from jaxdata.tokens._formats.megatron import index_bytes
from jaxdata.tokens._megatron.blend import blended

with warnings.catch_warnings(action="ignore"):
    import torch
    from megatron.core.datasets import gpt_dataset, helpers, indexed_dataset, utils

LENGTH, BATCH, ROWS, BLEND = 2048, 32, 4096, 10_000_000


def blend_times(count: int) -> dict[str, float]:
    shares = np.random.default_rng(0).dirichlet(np.ones(count))
    indices = np.zeros(BLEND, np.int16), np.zeros(BLEND, np.int64)
    return race(
        {
            "jaxdata": lambda: [*blended(shares.tolist(), BLEND, None)],
            "core": lambda: helpers.build_blending_indices(*indices, shares, count, BLEND, False),
        },
        3,
    )


def main(folder: Path) -> None:
    rng = np.random.default_rng(0)
    lengths = np.maximum(rng.lognormal(np.log(300), 1, 1_000_000).astype(np.int64), 2)
    rng.integers(0, 50_000, lengths.sum(), np.uint16).tofile(folder / "web.bin")
    (folder / "web.idx").write_bytes(b"".join(index_bytes(lengths, np.dtype(np.uint16))))
    prefix, size = str(folder / "web"), int(2.5 * lengths.sum() / LENGTH)
    os.environ["JAXDATA_CACHE"] = cache = str(folder / "cache")
    os.sync()

    def ours():
        shutil.rmtree(cache, ignore_errors=True)
        return tokens.megatron(tokens.load(prefix), LENGTH, num_samples=size)

    def theirs():
        shutil.rmtree(prefix, ignore_errors=True)
        flags = "reset_position_ids", "reset_attention_mask", "eod_mask_loss"
        config = gpt_dataset.GPTDatasetConfig(
            random_seed=1234,
            sequence_length=LENGTH,
            blend=([prefix], None),
            split="1,0,0",
            tokenizer=types.SimpleNamespace(eod=0, vocab_size=50_000, unique_identifiers={}),
            create_attention_mask=False,
            **dict.fromkeys(flags, False),
        )
        data, documents = indexed_dataset.IndexedDataset(prefix), np.arange(len(lengths))
        return gpt_dataset.GPTDataset(data, prefix, documents, size, utils.Split.train, config)

    times = {"Planning": race({"jaxdata": ours, "core": theirs}, 3)}
    own = jaxdata.loader(jaxdata.select(ours(), range(ROWS)), BATCH)
    other = torch.utils.data.DataLoader(theirs(), BATCH, sampler=range(ROWS))
    times["Reading"] = race({"jaxdata": lambda: all(own), "core": lambda: all(other)}, 5)
    times |= {f"Blending {BLEND:,} rows of {n} data sets": blend_times(n) for n in (3, 30)}
    rows = [
        (task, f"{x['jaxdata']:.3f}", f"{x['core']:.3f}", f"{x['core'] / x['jaxdata']:.1f}x")
        for task, x in times.items()
    ]
    print_table(None, ("Task", "jaxdata, s", "megatron-core, s", "Speed"), rows)
    reading = times["Reading"]
    headline("Megatron's rows", reading["jaxdata"], {"megatron-core": reading["core"]}, {})
    blend = times[f"Blending {BLEND:,} rows of 30 data sets"]
    headline("Planning Megatron's blend", blend["jaxdata"], {"megatron-core": blend["core"]}, {})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
