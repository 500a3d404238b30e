"""Trains a tiny GPT-NeoX with transformers, saves its run as Pythia's is published, and plots it.

python scripts/examples/training_dynamics.py run/
"""

import argparse
import json
import math
import pickle
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import GPTNeoXConfig, GPTNeoXForCausalLM

from jaxdata import pythia

SIZE, HEADS, LENGTH = "tiny", 4, 64
KEPT = ("attention.query_key_value", "attention.dense", "mlp.dense_4h_to_h")
TEXT = torch.tensor(list("".join(topics.values()).encode()))


def rows(text: torch.Tensor, count: int) -> torch.Tensor:
    return text[torch.randint(len(text) - LENGTH, (count, 1)) + torch.arange(LENGTH)]


def dump(folder: Path, name: str, tensors: dict[str, torch.Tensor]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / f"checkpoint_{name}.pickle", "wb") as stream:
        pickle.dump({layer: value.detach().clone() for layer, value in tensors.items()}, stream)


@torch.no_grad()
def save_checkpoint(
    folder: Path, model: torch.nn.Module, layers: dict, held_out: torch.Tensor
) -> None:
    last_tokens = {}
    hooks = [
        layer.register_forward_hook(lambda _, __, out, n=name: last_tokens.update({n: out[:, -1]}))
        for name, layer in layers.items()
    ]
    loss = model(held_out, labels=held_out).loss.item()
    for hook in hooks:
        hook.remove()
    dump(folder, "activations", last_tokens)
    dump(folder, "weights", {name: layer.weight for name, layer in layers.items()})
    (folder / "evals.json").write_text(json.dumps({"loss": loss, "ppl": math.exp(loss)}))


def train(root: Path, steps: int) -> None:
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 4}
    model = GPTNeoXForCausalLM(GPTNeoXConfig(vocab_size=256, num_attention_heads=HEADS, **sizes))
    layers = {name: layer for name, layer in model.named_modules() if name.endswith(KEPT)}
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    held_out = rows(TEXT[-20_000:], 128)
    checkpoints = {0, *(2**n for n in range(steps.bit_length())), steps}
    folders = {step: root / f"models/{SIZE}/checkpoint_{step}" for step in checkpoints}
    for step in range(steps):
        if step in folders:
            save_checkpoint(folders[step], model, layers, held_out)
        batch = rows(TEXT[:-20_000], 16)
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        for near in (each for each in folders if abs(each - step) <= 5):
            dump(folders[near], f"gradients_{step}", {n: m.weight.grad for n, m in layers.items()})
        optimizer.step()
    save_checkpoint(folders[steps], model, layers, held_out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("--steps", type=int, default=1024)
    options = parser.parse_args()
    root = options.root

    train(root, options.steps)
    evals = pythia.evals(SIZE, root=root)
    evals.table().save(root / "evals.png")
    print(f"loss at first: {evals[0]['loss']:.3f}\nloss at last: {evals[-1]['loss']:.3f}")
    for metric in "cka", "proportional_effective_rank", "gradient_similarity":
        table = pythia.analyze(metric, SIZE, root=root)
        table.save(root / f"{metric}.png")
        print(f"mean {metric} at first: {table.values[:, 0].mean():.3f}")
    pythia.analyze("effective_rank", SIZE, root=root, ov=True, num_heads=HEADS).save(
        root / "ov.png"
    )


if __name__ == "__main__":
    main()
