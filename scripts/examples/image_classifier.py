"""Trains an image classifier with augmentation. Run it again with more epochs, and it continues.

python scripts/examples/image_classifier.py runs/digits                  # scikit-learn's digits
python scripts/examples/image_classifier.py runs/mine --data photos/     # a folder for each class
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from PIL import Image

import jaxdata

SIZE, SHIFT = 16, 1


def write_digits(folder: Path) -> Path:
    """The UCI handwritten digits that come with scikit-learn, as a folder of PNG files."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    for number, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray((pixels * 15).astype(np.uint8)).save(folder / f"{label}/{number}.png")
    return folder


def random_shift(row: dict, rng: np.random.Generator) -> dict:
    framed = np.pad(row["image"], [(SHIFT, SHIFT), (SHIFT, SHIFT), (0, 0)])
    top, left = rng.integers(2 * SHIFT + 1, size=2)
    return {"image": framed[top : top + SIZE, left : left + SIZE], "label": row["label"]}


class Classifier(nnx.Module):
    def __init__(self, classes: int, rngs: nnx.Rngs) -> None:
        self.first = nnx.Conv(3, 16, (3, 3), strides=2, rngs=rngs)
        self.second = nnx.Conv(16, 32, (3, 3), strides=2, rngs=rngs)
        self.head = nnx.Linear(32 * (SIZE // 4) ** 2, classes, rngs=rngs)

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
    return jnp.sum((model(batch["image"]).argmax(-1) == batch["label"]) & batch["valid"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--data")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()

    photos = jaxdata.as_source(options.data or write_digits(options.output / "digits"), size=SIZE)
    train, held_out = jaxdata.split(photos, 0.2)
    mesh = Mesh(np.array(jax.devices()), "data")
    shared = {"sharding": NamedSharding(mesh, P("data")), "threads": options.threads}
    batch_size = 8 * max(jax.device_count(), 4)
    loader = jaxdata.loader(train, batch_size, seed=0, transform=random_shift, **shared)
    held_out_batches = jaxdata.loader(held_out, batch_size, **shared)

    with jax.set_mesh(mesh):
        model = Classifier(len(photos.classes), nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, optax.adamw(3e-3), wrt=nnx.Param)

    # Between epochs, the epoch's number is all the state that the data needs. To save within an
    # epoch, store the iterator's state, as text_classifier.py does.
    with ocp.CheckpointManager(options.output.absolute() / "checkpoints") as manager:
        if done := manager.latest_step() or 0:
            like = ocp.args.StandardRestore(nnx.state((model, optimizer)))
            nnx.update((model, optimizer), manager.restore(done, args=like))
        for epoch in range(done, options.epochs):
            for batch in loader.epoch(epoch):
                train_step(model, optimizer, batch)
            manager.save(epoch + 1, args=ocp.args.StandardSave(nnx.state((model, optimizer))))
            right = sum(int(count_right(model, batch)) for batch in held_out_batches)
            print(f"held-out accuracy after epoch {epoch + 1}: {right / len(held_out):.4f}")


if __name__ == "__main__":
    main()
