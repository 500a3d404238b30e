"""Writes the files that stand in for your own in the tutorials. It downloads nothing.

python sample_data.py texts   # texts.jsonl and tokenizer.json
python sample_data.py chats   # chats.jsonl
python sample_data.py zoo     # zoo/, with torch checkpoints and results.csv
"""

import argparse
import csv
import itertools
import json
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np


def write_records(path: str, records: list[dict]) -> None:
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    print(f"wrote {len(records):,} records to {path}")


def write_texts() -> None:
    """Python's language reference, and a tokenizer small enough for a model that a CPU trains."""
    from tokenizers import ByteLevelBPETokenizer

    paragraphs = (each for topic in topics.values() for each in topic.split("\n\n"))
    texts = list(dict.fromkeys(" ".join(each.split()) for each in paragraphs if len(each) > 100))
    write_records("texts.jsonl", [{"text": text} for text in texts])
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts, 512, show_progress=False, special_tokens=["<|endoftext|>"])
    tokenizer.save("tokenizer.json")


def write_chats() -> None:
    """Requests to a home assistant, which answers each with a command in JSON."""
    requests = "Turn {state} the {device} in the {room}.", "I want the {room} {device} {state}."
    rooms = "kitchen", "hall", "bedroom", "office", "cellar", "attic", "study", "bathroom"
    devices = "lamp", "fan", "heater", "radio", "speaker", "screen", "camera"
    chats = []
    for request, room, device, state in itertools.product(requests, rooms, devices, ("on", "off")):
        command = {"room": room, "device": device, "state": state}
        turns = {
            "system": "You run a house.",
            "user": request.format(**command),
            "assistant": json.dumps(command),
        }
        chats.append({"messages": [{"role": r, "content": text} for r, text in turns.items()]})
    write_records("chats.jsonl", np.random.default_rng(0).permutation(chats).tolist())


def write_zoo() -> None:
    """Classifiers of the UCI handwritten digits, saved after each epoch. One run diverges."""
    import torch
    from sklearn.datasets import load_digits

    torch.set_num_threads(1)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images, results = images.float() / 16, []
    for run, rate in enumerate([*10 ** np.random.default_rng(0).uniform(-2, -0.3, 119), 1e6]):
        torch.manual_seed(run)
        layers = torch.nn.Linear(64, 16), torch.nn.ReLU(), torch.nn.Linear(16, 10)
        model = torch.nn.Sequential(*layers)
        optimizer = torch.optim.SGD(model.parameters(), rate)
        Path(f"zoo/run_{run}").mkdir(parents=True, exist_ok=True)
        for epoch in range(1, 5):
            for rows in torch.randperm(1280).split(64):
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
                optimizer.step()
            path = f"run_{run}/epoch_{epoch}.pt"
            torch.save(model.state_dict(), f"zoo/{path}")
            accuracy = (model(images[1280:]).argmax(1) == labels[1280:]).float().mean()
            results.append((path, run, f"{rate:.3g}", f"{accuracy:.3f}"))
    with open("zoo/results.csv", "w", newline="") as table:
        csv.writer(table).writerows([("path", "run", "learning_rate", "accuracy"), *results])
    print(f"wrote {len(results)} checkpoints and results.csv to zoo/")


def main() -> None:
    writers = {"texts": write_texts, "chats": write_chats, "zoo": write_zoo}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=writers)
    writers[parser.parse_args().kind]()


if __name__ == "__main__":
    main()
