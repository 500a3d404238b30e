"""Symmetries

Deriving includes tracing, compiling and the proof, and is timed once, in a fresh process. The
transformer is the reference decoder at GPT-2's size: 12 layers, 124M parameters.

The ResNet-18s have random weights, and the figures are means over four pairs. The plain version is
Algorithm 1 of Git Re-Basin in NumPy and SciPy, given our groups. Both run until nothing improves,
and the distance shows how far they get. Permuting is of 8 models' tokens, under `jit`.
"""

import functools
import itertools
import sys
import time
from pathlib import Path

import jax
import numpy as np
from flax import nnx
from harness import headline, in_fresh_process, print_table, race
from scipy.optimize import linear_sum_assignment

from jaxdata import models, weights

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from resnet import ResNet18

IMAGE = np.random.default_rng(0).standard_normal((1, 224, 224, 3), np.float32)


def derive(name: str) -> None:
    if name == "ResNet-18":
        model, x = ResNet18(nnx.Rngs(0)), IMAGE
    else:
        config = models.DecoderConfig(
            vocab_size=50257,
            width=768,
            num_layers=12,
            num_heads=12,
            learned_positions=1024,
            rotary_share=0,
        )
        model, x = models.Decoder(config, rngs=nnx.Rngs(0)), np.arange(8)[None]
    jax.block_until_ready(model)
    began = time.perf_counter()
    sizes = weights.symmetry(model, x).sizes
    print(f"| {name} | {len(sizes)} | {time.perf_counter() - began:.1f} |")


def plain_matching(axes: dict[str, dict[int, int]], sizes, model: dict, reference: dict) -> dict:
    """`axes` has, for each tensor, the group of each axis that moves."""
    orders, rng = [np.arange(size) for size in sizes], np.random.default_rng(0)

    def permuted(name: str, but: int | None = None) -> np.ndarray:
        array = model[name]
        for axis, group in axes[name].items():
            if axis != but:
                array = array.take(orders[group], axis)
        return array

    for _ in range(100):
        improved = False
        for group in rng.permutation(len(sizes)):
            size = sizes[group]
            scores = np.zeros((size, size), np.float32)
            for name, own in axes.items():
                for axis in (axis for axis in own if own[axis] == group):
                    both = reference[name], permuted(name, but=axis)
                    left, right = (np.moveaxis(x, axis, 0).reshape(size, -1) for x in both)
                    scores += left @ right.T
            rows, order = linear_sum_assignment(scores, maximize=True)
            improved |= scores[rows, order].sum() > scores[rows, orders[group]].sum() + 1e-12
            orders[group] = order
        if not improved:
            break
    return model | {name: permuted(name) for name in axes}


def arrays_of(model: nnx.Module) -> dict[str, np.ndarray]:
    flat = nnx.to_flat_state(nnx.state(model))
    return {".".join(map(str, path)): np.asarray(each[...]) for path, each in flat}


def align(symmetry: weights.Symmetry, pairs: list[tuple[dict, dict]]) -> None:
    axes = {
        name: {x.axis: x.group for x in plan.regions[0].digits if x.group is not None}
        for name, plan in symmetry._data.flax.items()
        if plan.regions and plan.is_trained
    }
    contenders = {
        "jaxdata": lambda: [symmetry.align(*pair) for pair in pairs],
        "Plain NumPy": lambda: [plain_matching(axes, symmetry.sizes, *pair) for pair in pairs],
    }

    def distance(found: list[dict]) -> str:
        both = zip(found, pairs, strict=True)
        squares = [sum(np.square(a[name] - b[name]).sum() for name in axes) for a, (_, b) in both]
        return f"{np.sqrt(squares).mean():.2f}"

    seconds = {name: each / len(pairs) for name, each in race(contenders, rounds=3).items()}
    headline("Aligning", seconds["jaxdata"], {"Plain NumPy": seconds["Plain NumPy"]}, {})
    rows = [(n, f"{seconds[n]:.2f}", distance(run())) for n, run in contenders.items()]
    rows.append(("Not aligned", "", distance([model for model, _ in pairs])))
    print_table("Aligning two ResNet-18s", ("", "Seconds", "Distance"), rows)


def permute(symmetry: weights.Symmetry, model: dict) -> None:
    tokenizer, key = weights.fit([model]), jax.random.key(0)
    tokens = jax.device_put(np.stack([tokenizer.encode(model)] * 8))
    moved = jax.jit(functools.partial(symmetry.permute, tokenizer=tokenizer))
    copied = jax.jit(lambda x: x + 1)
    zoo = weights.zoo([model] * 8, tokenizer)
    permuted = symmetry.permute(zoo, 0)
    seconds = race(
        {
            "`permute` on tokens": lambda: moved(tokens, key).block_until_ready(),
            "A copy of the tokens": lambda: copied(tokens).block_until_ready(),
            "Reading a permuted zoo": lambda: permuted.read(range(8)),
            "Reading the zoo": lambda: zoo.read(range(8)),
        },
        rounds=4,
    )
    ours, copy, *_ = seconds.values()
    headline("Permuting tokens", ours, {}, {"A copy": copy})
    rows = [(name, f"{each / 8 * 1e3:.0f}") for name, each in seconds.items()]
    print_table("Permuting ResNet-18", ("", "ms a model"), rows)


def main() -> None:
    if sys.argv[1:]:
        derive(sys.argv[1])
        return
    print_table("Deriving", ("Model", "Groups", "Seconds"), [])
    for name in "ResNet-18", "Transformer":
        in_fresh_process(name)
    symmetry = weights.symmetry(ResNet18(nnx.Rngs(0)), IMAGE)
    trees = [arrays_of(ResNet18(nnx.Rngs(seed))) for seed in range(5)]
    align(symmetry, list(itertools.pairwise(trees)))
    permute(symmetry, trees[0])


if __name__ == "__main__":
    main()
