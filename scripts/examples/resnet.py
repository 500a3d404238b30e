"""Loads timm's ResNet-18 into a Flax ResNet with four rules, and proves the port against torch.

python resnet.py --output resnet18           # also writes it as an Orbax checkpoint
python resnet.py --trace trace.safetensors   # compares it with what resnet_trace.py recorded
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
        self.conv = nnx.Conv(
            inputs, outputs, (size, size), stride, padding=size // 2, use_bias=False, rngs=rngs
        )
        self.norm = nnx.BatchNorm(
            outputs, momentum=0.9, epsilon=1e-5, use_running_average=True, rngs=rngs
        )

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


def make() -> ResNet18:
    return ResNet18(nnx.Rngs(0))


def load(source: str) -> ResNet18:
    return checkpoints.restore(source, make, rules=RULES)


def plant_bug(model: ResNet18) -> None:
    """As if `padding=` had been forgotten in one layer, which leaves Flax's default."""
    model.stages["3"].layers[0].unit1.conv.padding = "SAME"


def prove(model: ResNet18, path: str) -> checkpoints.Comparison:
    report = checkpoints.compare(checkpoints.load_trace(path), model, rules=RULES)
    print(report)
    return report


def plot(report: checkpoints.Comparison, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure((6, 3), layout="constrained")
    axes = figure.subplots()
    errors = [layer.output_error for layer in report.layers]
    axes.plot(errors, "o", markersize=4, clip_on=False)
    axes.set_yscale("symlog", linthresh=1e-8)  # Some layers agree exactly.
    axes.set(yticks=[0, 1e-6, 1e-4, 1e-2, 1], ylim=(0, 3))
    worst = int(np.argmax(errors))
    axes.annotate(report.first or "", (worst, errors[worst]), (7, -3), textcoords="offset points")
    axes.set(xlabel="Layer, in the order of the calls", ylabel="Relative error of its output")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", default="timm/resnet18.a1_in1k")
    parser.add_argument("--output")
    parser.add_argument("--trace", help="a file from resnet_trace.py, to compare the model with")
    parser.add_argument("--plant-bug", action="store_true", help="pad one convolution wrongly")
    parser.add_argument("--plot", help="a picture of each layer's error; needs --trace")
    options = parser.parse_args()

    if options.output:
        checkpoints.convert(options.source, options.output, like=make, rules=RULES, verify=True)
    model = load(options.output or options.source)
    if options.plant_bug:
        plant_bug(model)
    if options.trace:
        report = prove(model, options.trace)
        if options.plot:
            plot(report, options.plot)
    else:
        images = np.random.default_rng(0).normal(size=(1, 224, 224, 3)).astype(np.float32)
        print("likeliest ImageNet classes of noise:", np.argsort(-model(images)[0])[:5].tolist())


if __name__ == "__main__":
    main()
