"""A plain torch run, for continue_run.py to take over halfway. It does not use jaxdata.

python torch_run.py run/
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def make_model() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 128), nn.LayerNorm(128), nn.GELU(), nn.Linear(128, 10))


def train(data: TensorDataset, options: argparse.Namespace) -> list[float]:
    sampler = DistributedSampler(data, num_replicas=1, rank=0)
    loader = DataLoader(data, options.batch_size, sampler=sampler, drop_last=True)
    model, losses = make_model(), []
    optimizer = torch.optim.AdamW(model.named_parameters(), options.lr, weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.epochs * len(loader))
    for epoch in range(options.epochs):
        sampler.set_epoch(epoch)
        for images, labels in loader:
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            losses.append(loss.item())
            if len(losses) == options.save_at:
                parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
                saved = {name: part.state_dict() for name, part in parts.items()}
                torch.save({**saved, "args": options}, options.folder / "checkpoint.pt")
    return losses


def row_order(data: TensorDataset, options: argparse.Namespace) -> list[int]:
    """The rows that the whole run trains on, in order. No data is read for this."""
    sampler, order = DistributedSampler(data, num_replicas=1, rank=0), []
    for epoch in range(options.epochs):
        sampler.set_epoch(epoch)
        order += list(sampler)[: len(data) // options.batch_size * options.batch_size]
    return order


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--lr", type=float, default=1e-2)
    parser.add_argument("--save-at", type=int, default=30, help="the step of the checkpoint")
    options = parser.parse_args()

    torch.manual_seed(0)
    images, labels = load_digits(return_X_y=True)  # The UCI handwritten digits.
    images = images.astype(np.float32) / 16
    data = TensorDataset(torch.tensor(images), torch.tensor(labels))
    options.folder.mkdir(parents=True, exist_ok=True)
    losses = train(data, options)
    np.savez(options.folder / "data.npz", image=images, label=labels)
    np.save(options.folder / "order.npy", row_order(data, options))
    np.savetxt(options.folder / "losses.txt", losses)
    print(f"saved step {options.save_at} of {len(losses)}; the last loss is {losses[-1]:.6f}")


if __name__ == "__main__":
    main()
