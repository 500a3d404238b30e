"""Calibration

From JSONL in the page cache, with the tokenizer already loaded. The first build from a file
searches it for its line ends, which later ones find in jaxdata's cache. The last row is the usual
script: read, shuffle, tokenize, cut.
"""

import json
import os
import random
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from harness import headline, peak_heap, print_table, race
from tokenizing import TOKENIZER, documents
from transformers import AutoTokenizer

from jaxdata import calibration

ROWS, LENGTH = 128, 4096


def main(folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER, model_max_length=1 << 30)
    os.environ["JAXDATA_CACHE"] = str(folder / "cache")
    small, large = folder / "50.jsonl", folder / "500.jsonl"
    lines = "".join(json.dumps({"text": text}) + "\n" for text in documents(50_000_000))
    small.write_text(lines)
    with large.open("w") as stream:
        stream.writelines([lines] * 10)

    needed = calibration.build(small, tokenizer).texts
    calibration.build(large, tokenizer)

    def first(path: Path) -> calibration.CalibrationSet:
        with mock.patch.dict(os.environ, JAXDATA_CACHE=tempfile.mkdtemp(dir=folder)):
            return calibration.build(path, tokenizer)

    def everything() -> np.ndarray:
        texts = [json.loads(line)["text"].rstrip() + "\n" for line in small.open()]
        random.shuffle(texts)
        ids = np.concatenate(tokenizer(texts).input_ids)
        return ids[: ROWS * LENGTH].reshape(ROWS, LENGTH)

    limit = "`encode_batch_fast` on just the needed text"
    contenders = {
        limit: lambda: tokenizer.backend_tokenizer.encode_batch_fast(needed),
        "`build` from 50 MB": lambda: calibration.build(small, tokenizer),
        "`build` from 500 MB": lambda: calibration.build(large, tokenizer),
        "`build` from 50 MB, the first time": lambda: first(small),
        "`build` from 500 MB, the first time": lambda: first(large),
        "`build` from 50 MB, windows": lambda: calibration.build(
            small, tokenizer, strategy="windows"
        ),
    }
    seconds = race(contenders)
    contenders[usual := "Tokenizing all 50 MB first"] = everything
    seconds |= race({usual: everything}, rounds=1)
    headline(
        "A calibration set",
        seconds["`build` from 50 MB"],
        {"Tokenizing all": seconds[usual]},
        {"The tokenizer alone": seconds[limit]},
    )
    print_table(
        f"{ROWS} x {LENGTH} tokens of {TOKENIZER}",
        ["", "Seconds", "Against the tokenizer", "Peak heap, MB"],
        [
            [
                name,
                f"{time:.2f}",
                f"{time / seconds[limit]:.2f}x",
                f"{peak_heap(contenders[name]) / 1e6:.0f}",
            ]
            for name, time in seconds.items()
        ],
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
