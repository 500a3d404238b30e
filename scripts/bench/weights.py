"""Weights as data

Four random float32 torch files of each model's shapes, in the page cache, at a token size of 8192.
RPG's way is `torch.load`, normalise, pad and concatenate. torch and jaxdata both use two threads,
and the copy one.
"""

import os
import tempfile
from pathlib import Path

import numpy as np
import torch
from harness import headline, peak_heap, print_table, race

from jaxdata import weights

TOKEN_SIZE, MODELS, WINDOW = 8192, 4, 128


def resnet_18() -> dict[str, tuple[int, ...]]:
    convolutions, inputs = [(64, 3, 7, 7)], 64
    for width in (64, 128, 256, 512):
        convolutions += [(width, inputs, 3, 3), *[(width, width, 3, 3)] * 3]
        convolutions += [(width, inputs, 1, 1)] * (inputs != width)
        inputs = width
    shapes = {}
    for i, shape in enumerate(convolutions):
        shapes[f"conv{i}.weight"] = shape
        shapes |= {
            f"bn{i}.{k}": shape[:1] for k in ("weight", "bias", "running_mean", "running_var")
        }
    return shapes | {"fc.weight": (1000, 512), "fc.bias": (1000,)}


def vit_base() -> dict[str, tuple[int, ...]]:
    block = {"norm1": (768,), "qkv": (2304, 768), "proj": (768, 768), "norm2": (768,)}
    block |= {"fc1": (3072, 768), "fc2": (768, 3072)}
    layers = {f"{i}.{name}": shape for i in range(12) for name, shape in block.items()}
    layers |= {"patch": (768, 3, 16, 16), "norm": (768,), "head": (1000, 768)}
    shapes = {"cls_token": (1, 1, 768), "pos_embed": (1, 197, 768)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes


def torch_row(path: Path, tokenizer: weights.Tokenizer) -> torch.Tensor:
    state, pieces = torch.load(path, weights_only=True), []
    for entry in tokenizer.entries:
        values = state[entry.name].flatten()
        if entry.variance_scale:
            values = torch.log(values / entry.variance_scale + 0.05)
        values = (values - entry.mean) / entry.std
        pieces.append(torch.nn.functional.pad(values, (0, -len(values) % TOKEN_SIZE)))
    return torch.cat(pieces).view(-1, TOKEN_SIZE)


def torch_fit(paths: list[Path]) -> list:
    states = (torch.load(path, weights_only=True) for path in paths)
    return [(value.mean(), value.std()) for state in states for value in state.values()]


def grid_embedding(tokenizer: weights.Tokenizer) -> torch.Tensor:
    """The whole (tensors, tokens, width) grid, of which each tensor then takes its part."""
    counts, half = np.bincount(tokenizer.coordinates[:, 0]).tolist(), TOKEN_SIZE // 2
    rates = 10_000 ** (-torch.arange(0, half, 2) / half)

    def waves(count: int) -> torch.Tensor:
        angles = torch.arange(count)[:, None] * rates
        return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)

    grid = torch.zeros(len(counts), max(counts), TOKEN_SIZE)
    grid[..., :half], grid[..., half:] = waves(max(counts)), waves(len(counts))[:, None]
    return torch.cat([grid[i, :count] for i, count in enumerate(counts)])


def measure(name: str, shapes: dict[str, tuple[int, ...]], folder: Path) -> None:
    paths = [folder / f"{name}{number}.pth" for number in range(MODELS)]
    for path in paths:
        torch.save(
            {k: torch.rand(s) if "var" in k else torch.randn(s) for k, s in shapes.items()}, path
        )
    os.sync()
    tokenizer = weights.fit(paths)
    rows, windows = weights.zoo(paths, tokenizer), weights.zoo(paths, tokenizer, window=WINDOW)
    np.testing.assert_allclose(rows[0]["tokens"], torch_row(paths[0], tokenizer), atol=1e-4)
    np.testing.assert_allclose(
        tokenizer.position_embedding(TOKEN_SIZE), grid_embedding(tokenizer), atol=1e-3
    )
    chosen = np.linspace(0, len(windows) - 1, 10 * MODELS).astype(int)
    seconds = race(
        {
            "row": lambda: [rows[i] and None for i in range(MODELS)],
            "torch row": lambda: [torch_row(path, tokenizer).shape for path in paths],
            "copy": lambda: [np.fromfile(path, np.uint8).shape for path in paths],
            "windows": lambda: [windows[i] and None for i in chosen],
            "fit": lambda: weights.fit(paths),
            "torch fit": lambda: torch_fit(paths),
            "embedding": lambda: tokenizer.position_embedding(TOKEN_SIZE),
            "grid": lambda: grid_embedding(tokenizer),
        },
        rounds=4,
    )
    ms = {key: 1e3 * time / MODELS for key, time in seconds.items()}
    ms |= {"windows": ms["windows"] / 10, **{k: 1e3 * seconds[k] for k in ("embedding", "grid")}}
    headline(
        f"A zoo row of {name}", ms["row"], {"RPG's way": ms["torch row"]}, {"A copy": ms["copy"]}
    )
    headline(f"`fit` on {name}", ms["fit"], {"torch": ms["torch fit"]}, {"A copy": ms["copy"]})
    comparisons = {
        "A row, against RPG's way": ("row", "torch row"),
        "A row, against copying the file into memory": ("row", "copy"),
        "A window of 128 tokens, against our whole row": ("windows", "row"),
        "`fit` for each model, against `torch.load`, mean and std": ("fit", "torch fit"),
        "The 2-D embedding at width 8192, against the full grid": ("embedding", "grid"),
    }
    table = [
        (what, f"{ms[ours]:.2f}", f"{ms[other]:.1f}", f"{ms[other] / ms[ours]:.2f}x")
        for what, (ours, other) in comparisons.items()
    ]
    print_table(
        f"{name}, {tokenizer.num_tokens:,} tokens", ("", "jaxdata, ms", "Other, ms", "Speed"), table
    )
    heap = peak_heap(lambda: tokenizer.position_embedding(TOKEN_SIZE))
    print(f"\nThe embedding's peak heap is {heap / tokenizer.mask.size / 4:.2f} times its output.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        measure("ResNet-18", resnet_18(), Path(scratch))
        measure("ViT-Base", vit_base(), Path(scratch))
