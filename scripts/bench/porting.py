"""Converting with rules

A 2 GB Llama-shaped safetensors file in the page cache to Orbax, for a model whose layers are
stacked for `nnx.scan`, with q, k and v fused, gate and up fused, and every matrix transposed. Each
way runs in a fresh process, and is timed until its result is on the disk. "By hand" is what porting
scripts do: `safetensors`, NumPy's `concatenate` and `stack`, and an uncompressed Orbax save.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
from harness import headline, measured, print_table

ROUNDS = 3
CASES = {  # Layers, width and dtype.
    "216 tensors in float32": (24, 1216, np.float32),
    "216 tensors in bfloat16": (24, 1728, ml_dtypes.bfloat16),
    "2,160 tensors in float32": (240, 384, np.float32),
}
FUSED = {
    "qkv": ["q_proj", "k_proj", "v_proj"],
    "out": ["o_proj"],
    "gate_up": ["gate_proj", "up_proj"],
    "down": ["down_proj"],
}
NORMS = ["input_layernorm", "post_attention_layernorm"]


def shapes(width: int) -> dict[str, tuple[int, ...]]:
    return {
        **dict.fromkeys(["q_proj", "o_proj"], (width, width)),
        **dict.fromkeys(["k_proj", "v_proj"], (width // 4, width)),
        **dict.fromkeys(["gate_proj", "up_proj"], (4 * width, width)),
        "down_proj": (width, 4 * width),
        **dict.fromkeys(NORMS, (width,)),
    }


def make_file(path: Path, layers: int, width: int, dtype) -> None:
    from jaxdata import checkpoints

    rng = np.random.default_rng(0)
    one = {n: rng.standard_normal(s, np.float32).astype(dtype) for n, s in shapes(width).items()}
    tensors = {f"layers.{i}.{name}.weight": x for i in range(layers) for name, x in one.items()}
    checkpoints.write(tensors, path, overwrite=True)


def with_rules(source: str, destination: str, layers: int, width: int):
    from flax import nnx

    from jaxdata import checkpoints

    def block(rngs):
        sizes = shapes(width)
        linears = {
            name: nnx.Linear(
                sizes[parts[0]][1], sum(sizes[p][0] for p in parts), use_bias=False, rngs=rngs
            )
            for name, parts in FUSED.items()
        }
        return nnx.Dict(linears | {name: nnx.RMSNorm(width, rngs=rngs) for name in NORMS})

    like = nnx.eval_shape(lambda: nnx.vmap(block)(nnx.Rngs(0).split(layers)))
    rules = {"": "layers.{i}"} | {
        name: checkpoints.concat(*(f"layers.{{i}}.{part}" for part in parts))
        for name, parts in FUSED.items()
    }
    return lambda: checkpoints.convert(source, destination, like=like, rules=rules)


def by_hand(source: str, destination: str, layers: int, _: int):
    import orbax.checkpoint as ocp
    from safetensors import safe_open

    def convert() -> None:
        with safe_open(source, "numpy") as file:

            def fused(layer: int, parts: list[str]) -> np.ndarray:
                return np.concatenate(
                    [file.get_tensor(f"layers.{layer}.{p}.weight") for p in parts]
                )

            groups = FUSED | {name: [name] for name in NORMS}
            tree = {n: np.stack([fused(i, p).T for i in range(layers)]) for n, p in groups.items()}
        ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_compression=False)).save(destination, tree)

    return convert


def copy(source: str, destination: str, *_: int):
    return lambda: subprocess.run(["cp", "--reflink=never", source, destination], check=True)


WAYS = {"jaxdata": with_rules, "by hand": by_hand, "cp": copy}


def main() -> None:
    cases = []
    with tempfile.TemporaryDirectory() as scratch:
        source, out = Path(scratch, "model.safetensors"), Path(scratch, "out")
        for title, (layers, width, dtype) in CASES.items():
            make_file(source, layers, width, dtype)
            results: dict[str, list] = {name: [] for name in WAYS}
            for name in [*WAYS] * ROUNDS:
                out.mkdir()
                os.sync()
                arguments = map(str, (name, source, out / "result", layers, width))
                printed = subprocess.check_output([sys.executable, __file__, *arguments])
                results[name].append(json.loads(printed))
                shutil.rmtree(out)
            seconds = {name: min(time for time, _ in each) for name, each in results.items()}
            rows = [
                (
                    name,
                    f"{seconds[name]:.2f}",
                    f"{seconds[name] / seconds['cp']:.2f}x",
                    "" if name == "cp" else f"{max(peak for _, peak in each) / 1e9:.2f}",
                )
                for name, each in results.items()
            ]
            cases.append(seconds)
            print_table(title, ("Way", "Seconds", "Against cp", "Peak heap, GB"), rows)
    worst = max(cases, key=lambda seconds: seconds["jaxdata"] / seconds["cp"])
    peer, limit = {"By hand": worst["by hand"]}, {"`cp`": worst["cp"]}
    headline("Converting, stacked and fused, at worst", worst["jaxdata"], peer, limit)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        run = WAYS[sys.argv[1]](*sys.argv[2:4], *map(int, sys.argv[4:]))
        seconds, _, peak = measured(lambda: (run(), os.sync()))
        print(json.dumps([seconds, peak]))
    else:
        main()
