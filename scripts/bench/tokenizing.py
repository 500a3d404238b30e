"""Tokenizing

On both cores. The tokenizer alone gets its texts in memory, and writes nothing.
"""

import json
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from harness import headline, print_table, race
from transformers import AutoTokenizer

from jaxdata import tokens

TOKENIZER = "openai-community/gpt2"
BATCH = 1000


def documents(size: int) -> list[str]:
    """Stretches of Python's reference, of log-normal length with a median of 1,200 characters."""
    text, rng = " ".join(" ".join(topics.values()).split()), np.random.default_rng(0)
    texts = []
    while size > 0:
        start, length = rng.integers(len(text) - 9), int(rng.lognormal(np.log(1200), 1)) + 9
        texts.append(text[start : start + length])
        size -= len(texts[-1])
    return texts


def main(megabytes: float) -> None:
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    backend, texts = tokenizer.backend_tokenizer, documents(int(megabytes * 1e6))
    counts = set()

    def alone() -> None:
        batches = (texts[start : start + BATCH] for start in range(0, len(texts), BATCH))
        count = sum(sum(map(len, backend.encode_batch_fast(batch))) for batch in batches)
        counts.add(count + len(texts))  # `tokenize` ends each document with one more.

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "text.jsonl")
        path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))

        def whole() -> None:
            counts.add(tokens.tokenize(path, tempfile.mkdtemp(dir=folder), tokenizer).tokens)

        peer = f"`encode_batch_fast`, {BATCH:,} texts at a time"
        seconds = race({peer: alone, "`tokenize`, JSONL to shards": whole}, rounds=5)
    (count,) = counts
    headline(
        "Tokenizing",
        seconds["`tokenize`, JSONL to shards"],
        {},
        {"The tokenizer alone": seconds[peer]},
    )
    print_table(
        f"{megabytes:g} MB in {len(texts):,} documents, {count:,} tokens of {TOKENIZER}",
        ["", "Seconds", "Million tokens/s", "Of the tokenizer's speed"],
        [
            [name, f"{time:.2f}", f"{count / time / 1e6:.2f}", f"{seconds[peer] / time:.0%}"]
            for name, time in seconds.items()
        ],
    )


if __name__ == "__main__":
    main(float(sys.argv[1]) if len(sys.argv) > 1 else 40)
