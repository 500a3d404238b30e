"""Writes runs in the published layout."""

import json
import pickle
import zlib

import numpy as np

STEPS = [0, *(2**n for n in range(10)), 1000, *range(3000, 143_001, 10_000)]
SHAPES = {
    "attention.query_key_value": (3, 1),
    "attention.dense": (1, 1),
    "mlp.dense_4h_to_h": (1, 4),
}
DENSE = "gpt_neox.layers.1.attention.dense"


def gradient_steps(step):
    return range(max(step - 5, 0), min(step + 5, 142_999) + 1)


def tensors(kind, step, gradient_step=None, width=4, depth=2):
    rng = np.random.default_rng(zlib.crc32(f"{kind} {step} {gradient_step}".encode()))
    return {
        f"gpt_neox.layers.{i}.{name}": rng.standard_normal(
            (16, width) if kind == "activations" else (a * width, b * width), np.float32
        )
        for i in range(depth)
        for name, (a, b) in SHAPES.items()
    }


def write_run(root, size="70m", steps=STEPS, wrap=np.asarray, gradients=True, **sizes):
    for step in steps:
        (folder := root / f"models/{size}/checkpoint_{step}").mkdir(parents=True)
        files = {kind: (kind, step) for kind in ("weights", "activations")}
        if gradients:
            files |= {f"gradients_{g}": ("gradients", step, g) for g in gradient_steps(step)}
        for name, key in files.items():
            saved = {layer: wrap(value) for layer, value in tensors(*key, **sizes).items()}
            (folder / f"checkpoint_{name}.pickle").write_bytes(pickle.dumps(saved))
        (folder / "evals.json").write_text(json.dumps({"loss": 9 / (step + 1), "ppl": step + 0.5}))
    return root
