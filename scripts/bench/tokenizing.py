"""Tokenizing

On both cores, from JSONL to shards. The tokenizer alone gets its texts in memory, and writes
nothing. datatrove does not shuffle, and parses with msgspec. TRL gets a `Dataset` in memory and a
template with generation markers, and its processes are forked. Ours are spawned within the time.
"""

import json
import os
import subprocess
import sys
import tempfile
import types
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

import msgspec
import numpy as np
from harness import headline, print_table, race
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from jaxdata import tokens

TOKENIZER, CHAT_TOKENIZER = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH = 1000
MARKED = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\\n' }}{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}{% else %}{{ m.content }}"
    "<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
)
ONE_DOCUMENT = """
import sys, time, tokenizers
from jaxdata import tokens
path, backend, began = sys.argv[1], tokenizers.Tokenizer.from_file(sys.argv[2]), time.perf_counter()
tokens.tokenize(path, f"{path}.out", backend, eos_id=50256)
peak = int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
print(f"{time.perf_counter() - began:.1f} {peak * 1024 / 1e6:,.0f}")
"""


def documents(size: int, median: int = 1200) -> list[str]:
    """Stretches of Python's reference, of log-normal length."""
    text, rng = " ".join(" ".join(topics.values()).split()), np.random.default_rng(0)
    texts = []
    while size > 0:
        start, length = rng.integers(len(text) - 9), int(rng.lognormal(np.log(median), 1)) + 9
        texts.append(text[start : start + length])
        size -= len(texts[-1])
    return texts


def write_lines(path: Path, records: list[dict]) -> Path:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def report(title: str, count: int, seconds: dict[str, float], base: str, column: str) -> None:
    rows = [
        [name, f"{time:.2f}", f"{count / time / 1e6:.2f}", f"{seconds[base] / time:.0%}"]
        for name, time in seconds.items()
    ]
    print_table(title, ["", "Seconds", "Million tokens/s", column], rows)


def plain_text(folder: Path, megabytes: float) -> None:
    from datatrove.data import Document
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.tokens import DocumentTokenizer

    file = hf_hub_download(TOKENIZER, "tokenizer.json")
    backend, texts = Tokenizer.from_file(file), documents(int(megabytes * 1e6))
    records, counts = [{"text": text} for text in texts], set()
    path = write_lines(folder / "text.jsonl", records)
    halves = [write_lines(folder / f"{i}.jsonl", records[i::2]) for i in range(2)]

    def alone() -> None:
        batches = (texts[start : start + BATCH] for start in range(0, len(texts), BATCH))
        count = sum(sum(map(len, backend.encode_batch_fast(batch))) for batch in batches)
        counts.add(count + len(texts))  # The others end each document with one more.

    def with_ids() -> None:
        batches = (texts[start : start + BATCH] for start in range(0, len(texts), BATCH))
        encodings = (each for batch in batches for each in backend.encode_batch_fast(batch))
        counts.add(sum(len(each.ids) + 1 for each in encodings))

    def ours() -> None:
        out = tempfile.mkdtemp(dir=folder)
        counts.add(tokens.tokenize(path, out, backend, eos_id=50256).tokens)

    def read(_: object, rank: int, tasks: int) -> Iterator[Document]:
        for half in halves[rank::tasks]:
            with half.open("rb") as lines:
                yield from (Document(msgspec.json.decode(line)["text"], "") for line in lines)

    def datatrove(tasks: int) -> None:
        out = tempfile.mkdtemp(dir=folder)
        step = DocumentTokenizer(
            out, file, eos_token="<|endoftext|>", batch_size=BATCH, shuffle_documents=False
        )
        with mock.patch.dict(os.environ, TOKENIZERS_PARALLELISM=str(tasks == 1)):
            logs = f"{out}/logs"
            LocalPipelineExecutor([read, step], tasks, logging_dir=logs, start_method="fork").run()
        counts.add(sum(each.stat().st_size for each in Path(out).glob("*.ds")) // 2)

    bare = f"`encode_batch_fast`, {BATCH:,} texts at a time"
    peers = {
        "datatrove, one task on both cores": lambda: datatrove(1),
        "datatrove, two tasks": lambda: datatrove(2),
    }
    limits = {bare: alone, "The same, and taking the ids out of its results": with_ids}
    seconds = race({**limits, "`tokenize`": ours, **peers}, rounds=7)
    (count,) = counts
    best = {"datatrove": min(map(seconds.get, peers))}
    headline("Tokenizing", seconds["`tokenize`"], best, {"The tokenizer alone": seconds[bare]})
    title = f"{megabytes:g} MB in {len(texts):,} documents, {count:,} tokens of {TOKENIZER}"
    report(title, count, seconds, bare, "Of the tokenizer's speed")


def chats(folder: Path, megabytes: float) -> None:
    import datasets
    from trl import SFTConfig, SFTTrainer

    datasets.disable_progress_bars()
    tokenizer, counts = AutoTokenizer.from_pretrained(CHAT_TOKENIZER), set()
    roles, texts = ["system", *["user", "assistant"] * 2], documents(int(megabytes * 1e6), 200)
    records = [
        {"messages": [{"role": r, "content": c.strip()} for r, c in zip(roles, own, strict=True)]}
        for own in zip(*[iter(texts)] * len(roles), strict=False)
    ]
    path, dataset = (
        write_lines(folder / "chats.jsonl", records),
        datasets.Dataset.from_list(records),
    )
    # What `SFTTrainer` does before its first step, without a model.
    trainer = types.SimpleNamespace(chat_template=MARKED, completion_only_loss=False)
    settings = {"assistant_only_loss": True, "max_length": None, "use_cpu": True, "bf16": False}

    def ours(processes: int) -> None:
        out = tempfile.mkdtemp(dir=folder)
        counts.add(tokens.tokenize(path, out, tokenizer, processes=processes).tokens)

    def trl(processes: int | None) -> None:
        config = SFTConfig(str(folder / "trl"), dataset_num_proc=processes, **settings)
        done = SFTTrainer._prepare_dataset(trainer, dataset, tokenizer, config, False, None, "")
        counts.add(sum(len(chunk.flatten()) for chunk in done.data["input_ids"].chunks))

    own = {
        "`tokenize`, no workers": lambda: ours(0),
        "`tokenize`, 1 process": lambda: ours(1),
        "`tokenize`, 2 processes": lambda: ours(2),
    }
    peers = {"TRL, 1 process": lambda: trl(None), "TRL, 2 processes": lambda: trl(2)}
    seconds = race(own | peers, rounds=3)
    (count,) = counts
    best, peer = (min(map(seconds.get, names)) for names in (own, peers))
    headline("Tokenizing chats", best, {"TRL": peer}, {})
    title = f"{len(records):,} chats of five messages, {count:,} tokens of {CHAT_TOKENIZER}"
    report(title, count, seconds, "`tokenize`, 1 process", "Of one process's speed")


def long_documents(folder: Path, sizes: list[float]) -> None:
    rows = []
    for megabytes in sizes:
        text = " ".join(documents(size := int(megabytes * 1e6)))[:size]
        path = write_lines(folder / f"{size}.jsonl", [{"text": text}])
        command = [
            sys.executable,
            "-c",
            ONE_DOCUMENT,
            path,
            hf_hub_download(TOKENIZER, "tokenizer.json"),
        ]
        rows.append([f"{megabytes:g} MB", *subprocess.check_output(command, text=True).split()])
    print_table("One long document", ["", "Seconds", "Peak memory of the process, MB"], rows)


def main(megabytes: float) -> None:
    with tempfile.TemporaryDirectory() as folder:
        plain_text(Path(folder), megabytes)
        chats(Path(folder), megabytes / 2)
        long_documents(Path(folder), [megabytes / 4, megabytes * 2.5])


if __name__ == "__main__":
    main(float(sys.argv[1]) if len(sys.argv) > 1 else 40)
