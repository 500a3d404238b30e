"""Trains an image classifier with augmentation. Run it again with more epochs, and it continues.

python image_classifier.py runs/digits                  # a torch Dataset of handwritten digits
python image_classifier.py runs/mine --data photos/     # a folder for each class
"""

import argparse
import math
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import torch
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

import jaxdata

SIZE, SHIFT = 16, 1


class Digits(torch.utils.data.Dataset):
    """The UCI handwritten digits that come with scikit-learn. An item is (image, label)."""

    classes = tuple("0123456789")

    def __init__(self, train: bool) -> None:
        digits, self.train = load_digits(), train
        chosen = (np.arange(len(digits.target)) % 5 > 0) == train
        images = torch.tensor(digits.images[chosen] * 15)[:, None]
        images = torch.nn.functional.interpolate(images, SIZE, mode="bilinear")
        self.images, self.labels = images.byte().repeat(1, 3, 1, 1), digits.target[chosen]

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image = self.images[index]
        if self.train:  # A random crop from torch's global generator, as in torchvision.
            top, left = torch.randint(2 * SHIFT + 1, (2,)).tolist()
            framed = torch.nn.functional.pad(image, [SHIFT] * 4)
            image = framed[:, top : top + SIZE, left : left + SIZE]
        return image, int(self.labels[index])


def channels_last(row: dict, rng: np.random.Generator) -> dict:
    return {"image": row["input"].movedim(0, -1), "label": row["target"]}


def from_dataset(processes: int, **shared) -> tuple:
    train, held_out = Digits(train=True), Digits(train=False)
    return (
        jaxdata.loader(train, seed=0, transform=channels_last, processes=processes, **shared),
        jaxdata.loader(held_out, transform=channels_last, **shared),
        train.classes,
    )


def random_shift(row: dict, rng: np.random.Generator) -> dict:
    framed = np.pad(row["image"], [(SHIFT, SHIFT), (SHIFT, SHIFT), (0, 0)])
    top, left = rng.integers(2 * SHIFT + 1, size=2)
    return {"image": framed[top : top + SIZE, left : left + SIZE], "label": row["label"]}


def from_folder(folder: str, threads: int, **shared) -> tuple:
    photos = jaxdata.as_source(folder, size=SIZE)
    train, held_out = jaxdata.split(photos, 0.2)
    return (
        jaxdata.loader(train, seed=0, transform=random_shift, threads=threads, **shared),
        jaxdata.loader(held_out, threads=threads, **shared),
        photos.classes,
    )


class Classifier(nnx.Module):
    def __init__(self, classes: int, rngs: nnx.Rngs) -> None:
        self.first = nnx.Conv(3, 16, (3, 3), strides=2, rngs=rngs)
        self.second = nnx.Conv(16, 32, (3, 3), strides=2, rngs=rngs)
        self.head = nnx.Linear(32 * math.ceil(SIZE / 4) ** 2, classes, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        features = nnx.relu(self.second(nnx.relu(self.first(images / 127.5 - 1))))
        return self.head(features.reshape(len(images), -1))


@nnx.jit
def train_step(model: Classifier, optimizer: nnx.Optimizer, batch: dict) -> None:
    def loss_of(model: Classifier) -> jax.Array:
        logits = model(batch["image"])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])
        return losses.mean(where=batch["valid"])

    optimizer.update(model, nnx.grad(loss_of)(model))


@nnx.jit
def count_right(model: Classifier, batch: dict) -> jax.Array:
    right = model(batch["image"]).argmax(-1) == batch["label"]
    return jnp.stack([right.sum(where=batch["valid"]), batch["valid"].sum()])


def train(model: Classifier, optimizer: nnx.Optimizer, loaders: list, folder: Path, epochs: int):
    batches, held_out = loaders
    with ocp.CheckpointManager(folder.absolute() / "checkpoints") as manager:
        if done := manager.latest_step() or 0:
            like = ocp.args.StandardRestore(nnx.state((model, optimizer)))
            nnx.update((model, optimizer), manager.restore(done, args=like))
        for epoch in range(done, epochs):
            model.train()
            for batch in batches.epoch(epoch):
                train_step(model, optimizer, batch)
            manager.save(epoch + 1, args=ocp.args.StandardSave(nnx.state((model, optimizer))))
            model.eval()
            right, total = sum(count_right(model, batch) for batch in held_out)
            print(f"held-out accuracy after epoch {epoch + 1}: {right / total:.4f}")


def show(batch: dict, classes: list[str], path: Path) -> None:
    figure = Figure((6, 1.9), layout="constrained")
    images, labels = np.asarray(batch["image"]), np.asarray(batch["label"])
    for axes, image, label in zip(figure.subplots(2, 8).flat, images, labels, strict=False):
        axes.imshow(image)
        axes.set(title=classes[label], xticks=[], yticks=[])
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--data")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--threads", type=int, default=2, help="workers for --data")
    parser.add_argument("--processes", type=int, default=2, help="workers for the torch Dataset")
    options = parser.parse_args()

    mesh = Mesh(np.array(jax.devices()), "data")
    batch_size = 8 * max(jax.device_count(), 4)
    shared = {"batch_size": batch_size, "sharding": NamedSharding(mesh, P("data"))}
    if options.data:
        *loaders, classes = from_folder(options.data, options.threads, **shared)
    else:
        *loaders, classes = from_dataset(options.processes, **shared)

    with jax.set_mesh(mesh):
        model = Classifier(len(classes), nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, optax.adamw(3e-3), wrt=nnx.Param)
    train(model, optimizer, loaders, options.output, options.epochs)
    show(loaders[0].at(0), classes, options.output / "batch.png")


if __name__ == "__main__":
    main()
