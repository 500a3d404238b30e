"""Opens token files as one corpus."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from jaxdata._files.access import access_with
from jaxdata._files.paths import Paths
from jaxdata._files.remote.block_cache import BLOCK_BYTES
from jaxdata._util.threads import map_waiting
from jaxdata.errors import DataError, warn, whole_number
from jaxdata.tokens._corpora.corpus import Corpus
from jaxdata.tokens._corpora.find import find_token_files
from jaxdata.tokens._corpora.sharded import ShardedCorpus
from jaxdata.tokens._formats import litgpt, olmo
from jaxdata.tokens._formats.examples import arrow_records, parse_examples
from jaxdata.tokens._formats.manifest import with_manifests
from jaxdata.tokens._formats.table import open_shard


def load(
    paths: Paths,
    *,
    dtype: DTypeLike | None = None,
    eos_id: int | None = None,
    mmap: bool = True,
    cache_bytes: int = 0,
    storage_options: Mapping[str, Any] | None = None,
) -> Corpus:
    """Opens token files as one corpus.

    It reads only their headers and a few samples, so the files may be far larger than memory. Raw
    `.bin`, llm.c, Megatron, fairseq, `.npy`, OLMo, lit-gpt, litData, datatrove, `.pt` and `.alm`
    files are all understood, as is a folder that `tokenize` wrote.

    Args:
        paths: A file, a folder, a glob or a URL, or a list of these. A folder or a glob is read in
            natural order, and files of other kinds in it are ignored. A list is read in the order
            given.
        dtype: The dtype of files that do not record one. The default is uint16.
        eos_id: The end-of-text id, which marks the documents in files that have no index. Without
            it, such a file is one document.
        mmap: Whether local files are mapped into memory. Give False in jobs where mapped pages
            count against the memory limit.
        cache_bytes: How many bytes of remote files to keep on the local disk. By default, none are.
        storage_options: Options for fsspec, such as credentials, an endpoint or headers.

    Returns:
        A `Corpus` of the documents of all the files.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     np.array([5, 6, 0, 7, 0], np.uint16).tofile(f"{folder}/train.bin")
    ...     [document["input_ids"].tolist() for document in load(folder, eos_id=0)]
    [[5, 6, 0], [7, 0]]
    """
    if whole_number("cache_bytes", cache_bytes, 0) and cache_bytes < BLOCK_BYTES:
        raise DataError(f"cache_bytes must be 0 or at least {BLOCK_BYTES:,}, not {cache_bytes}.")
    options = {
        "dtype": None if dtype is None else integer_dtype(dtype),
        "eos_id": None if eos_id is None else whole_number("eos_id", eos_id, 0),
        "access": access_with(storage_options, mmap=bool(mmap), cache_bytes=int(cache_bytes)),
    }
    return FileCorpus(paths, options)


def from_arrays(documents: Iterable[Any]) -> Corpus:
    """Makes a corpus from token ids that are already in memory.

    Args:
        documents: A list or a `datasets.Dataset`. Each item is a 1-D array of ids, or a dict with
            `input_ids`. To say which tokens get loss, a dict may have transformers' unshifted
            `labels`, `attention_mask` and `completion_mask`; or else `target_ids`, which are
            already shifted, and `target_weights`. Sequences that were packed into one item are
            marked by `seq_lens`, by an `attention_mask` that counts 1, 2, 3, or by `position_ids`
            that start again. Keys that begin with `chosen_` and `rejected_` make a preference pair.

    Returns:
        A `Corpus` with one document, example or pair for each item.

    >>> from_arrays([{"input_ids": [5, 6, 7], "labels": [-100, -100, 7]}])[0]
    {'input_ids': array([5, 6], dtype=int32), 'target_ids': array([-100,    7], dtype=int32)}
    """
    if isinstance(documents, str | Mapping) or not isinstance(documents, Iterable):
        raise DataError(
            f"from_arrays takes a list of documents, not a {type(documents).__name__}. For files "
            "use tokens.load, and from a DatasetDict choose one split."
        )
    # Reading a Dataset as Arrow is far faster, but would bypass a transform that the user set.
    if (
        hasattr(documents, "with_format")
        and getattr(documents, "format", {}).get("type") != "custom"
    ):
        documents = documents.with_format("arrow").iter(4096)
        documents = (record for table in documents for record in arrow_records(table))
    return ShardedCorpus([parse_examples("The list", documents).flatten("arrays")], None)


class FileCorpus(ShardedCorpus):
    """A corpus of files. It pickles as their paths, so a worker process opens them for itself."""

    def __init__(self, paths: Paths, options: dict[str, Any]) -> None:
        dtype, eos_id = options["dtype"], options["eos_id"]
        with options["access"].remembering() as access:
            files = find_token_files(paths, access)
            remote = any(file.is_remote for file in files)
            shards = map_waiting(lambda file: open_shard(file, dtype), files, remote=remote)
            olmo.refuse_lost_masks(shards)
            shards = litgpt.with_separator(shards, eos_id)
            shards = with_manifests(shards, access)
        stored = {shard.eos_id for shard in shards}
        if eos_id is None and len(stored) == 1:
            eos_id = stored.pop()
        for shard in shards:
            if eos_id is not None and eos_id > np.iinfo(shard.tokens.dtype).max and not shard.index:
                raise DataError(
                    f"{shard.name} holds {shard.tokens.dtype.name} tokens, so eos_id={eos_id} "
                    "cannot occur in it. Check the tokenizer, or the dtype."
                )
        raw = [shard for shard in shards if shard.format == "raw"]
        if raw and eos_id is None and any(shard.format == "megatron" for shard in shards):
            warn(
                f"{raw[0].name} has no index, though other files have, so it counts as one "
                "document. Copy its .idx, or give eos_id (--eos-id)."
            )
        super().__init__(shards, eos_id)
        self._paths = [file.path for file in files]
        self._options = options

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self._paths, self._options, self.stream_fingerprint)


def _reopen(paths: list[str], options: dict[str, Any], expected: str) -> Corpus:
    corpus = FileCorpus(paths, options)
    if corpus.stream_fingerprint != expected:
        raise DataError(f"{corpus.name} changed after it was opened. Load it again.")
    return corpus


def integer_dtype(dtype: DTypeLike) -> np.dtype:
    try:
        if np.dtype(dtype).kind in "iu":
            return np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        pass
    raise DataError(f"dtype must be an integer type, such as uint16 or uint32, not {dtype!r}.")
