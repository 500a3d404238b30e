"""Loads timm's ResNet-18 into a Flax ResNet with four rules.

python scripts/examples/resnet.py --output resnet18   # also writes it as an Orbax checkpoint
"""

import argparse

import jax
import numpy as np
from flax import nnx

from jaxdata import checkpoints

RULES = {
    "stem.{conv,norm}": "{conv,bn}1",
    "stages.{s}.layers.{b}.unit{u}.{conv,norm}": "layer{s}.{b}.{conv,bn}{u}",
    "stages.{s}.layers.{b}.shortcut.{conv,norm}": "layer{s}.{b}.downsample.{0,1}",
    "head": "fc",
}


class ConvNorm(nnx.Module):
    def __init__(self, inputs: int, outputs: int, size: int, stride: int, rngs: nnx.Rngs) -> None:
        # At stride 2, "SAME" would pad one side only, and torch pads both.
        self.conv = nnx.Conv(
            inputs, outputs, (size, size), stride, padding=size // 2, use_bias=False, rngs=rngs
        )
        self.norm = nnx.BatchNorm(outputs, epsilon=1e-5, use_running_average=True, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.norm(self.conv(x))


class Block(nnx.Module):
    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs) -> None:
        stride = outputs // inputs
        self.unit1 = ConvNorm(inputs, outputs, 3, stride, rngs)
        self.unit2 = ConvNorm(outputs, outputs, 3, 1, rngs)
        self.shortcut = ConvNorm(inputs, outputs, 1, stride, rngs) if stride > 1 else None

    def __call__(self, x: jax.Array) -> jax.Array:
        skipped = self.shortcut(x) if self.shortcut else x
        return nnx.relu(skipped + self.unit2(nnx.relu(self.unit1(x))))


class ResNet18(nnx.Module):
    def __init__(self, rngs: nnx.Rngs, width: int = 64) -> None:
        self.stem = ConvNorm(3, width, 7, 2, rngs)
        self.stages = nnx.Dict()
        for number in range(1, 5):
            inputs, width = width, width if number == 1 else 2 * width
            blocks = Block(inputs, width, rngs), Block(width, width, rngs)
            self.stages[str(number)] = nnx.Sequential(*blocks)
        self.head = nnx.Linear(width, 1000, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        x = nnx.max_pool(nnx.relu(self.stem(images)), (3, 3), (2, 2), ((1, 1), (1, 1)))
        for number in sorted(self.stages):
            x = self.stages[number](x)
        return self.head(x.mean(axis=(1, 2)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", default="timm/resnet18.a1_in1k")
    parser.add_argument("--output")
    options = parser.parse_args()

    like = nnx.eval_shape(lambda: ResNet18(nnx.Rngs(0)))
    if options.output:
        checkpoints.convert(options.source, options.output, like=like, rules=RULES, verify=True)
    model = checkpoints.restore(options.output or options.source, like, rules=RULES)
    images = np.random.default_rng(0).normal(size=(1, 224, 224, 3)).astype(np.float32)
    print("likeliest ImageNet classes of noise:", np.argsort(-model(images)[0])[:5].tolist())


if __name__ == "__main__":
    main()
