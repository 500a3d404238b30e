"""The tiny tokenizer and the naive corpus reader that the tests of `tokenize` share."""

import functools
import struct

import tokenizers
import transformers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

SPECIAL = ["<eos>", "<bos>", "<start>", "<end>"]
EOS, BOS, START, END = range(4)
TEXT = "the cat sat on a mat and dogs ran far user assistant system yes no naïve 🙂"
WORDS = TEXT.split()
CHATML = (
    "{{ bos_token }}{% for m in messages %}<start>{{ m.role }}\n{{ m.content }}<end>{{ '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)


@functools.cache
def _trained():
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=330, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([TEXT], trainer)
    return backend.to_str()


def tiny_tokenizer(frame=None, template=CHATML):
    """Byte-level BPE. `frame` is what it adds to a text, such as `<bos> $A`."""
    backend = tokenizers.Tokenizer.from_str(_trained())
    backend.post_processor = processors.ByteLevel(trim_offsets=True)
    if frame:
        special = [("<eos>", EOS), ("<bos>", BOS)]
        backend.post_processor = processors.TemplateProcessing(frame, special_tokens=special)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<eos>", bos_token="<bos>", chat_template=template
    )


def sentences(rng, count, longest=12):
    return [" ".join(rng.choice(WORDS, rng.integers(1, longest))) for _ in range(count)]


def read_shard(index_path):
    """(ids, mask) of each document, read the way that Megatron's `IndexedDataset` does."""
    index, data = index_path.read_bytes(), index_path.with_suffix(".bin").read_bytes()
    magic, version, code, count, entries = struct.unpack_from("<9sQBQQ", index)
    assert (magic, version, entries) == (b"MMIDIDX\0\0", 1, count + 1)
    numbers = struct.unpack(f"<{count}i{count}q{entries}q", index[34:])
    assert numbers[2 * count :] == tuple(range(entries))
    letter, width = {8: ("H", 2), 4: ("i", 4)}[code]
    loss = index_path.with_suffix(".loss")
    mask = loss.read_bytes() if loss.exists() else b""
    return [
        (list(struct.unpack_from(f"<{n}{letter}", data, at)), list(mask[at // width :][:n]))
        for n, at in zip(numbers[:count], numbers[count : 2 * count], strict=True)
    ]


def read_corpus(folder):
    return [document for path in sorted(folder.glob("*.idx")) for document in read_shard(path)]


def ids_in(folder):
    return [ids for ids, _ in read_corpus(folder)]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
