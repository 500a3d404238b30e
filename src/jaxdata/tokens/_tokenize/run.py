"""`tokenize`: reads, encodes and writes at once, and records its place after each shard."""

import contextlib
import copy
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any

from jaxdata._files.access import access_with
from jaxdata._files.paths import PathLike, as_path
from jaxdata._text.records.opening import open_records
from jaxdata._text.records.record import Position
from jaxdata._text.records.records import Records
from jaxdata._util import limits
from jaxdata._util.progress import Progress
from jaxdata.errors import DataError, warn, whole_number
from jaxdata.tokens._formats.manifest import Manifest
from jaxdata.tokens._formats.shard import Kind
from jaxdata.tokens._tokenize.cutting import cut_at_shards
from jaxdata.tokens._tokenize.destination import different_run_error, lock_for_writing, save, verify
from jaxdata.tokens._tokenize.driver import Bookmark, Driver, PlacedOutcome
from jaxdata.tokens._tokenize.encoder import BatchEncoder
from jaxdata.tokens._tokenize.fields import TemplateFields, choose_fields, field_or_template
from jaxdata.tokens._tokenize.items import ItemMaker
from jaxdata.tokens._tokenize.tasks import TokenRecipe
from jaxdata.tokens._tokenize.tokenizer import TextTokenizer
from jaxdata.tokens._tokenize.workers import LocalThreads, Workers, chosen_executor
from jaxdata.tokens._tokenize.writer import ShardWriter


@dataclasses.dataclass(frozen=True)
class Tokenized:
    """What `tokenize` wrote. With `shard`, the counts are those of this part only.

    It can be used as a path, so `tokens.load(result)` opens the corpus.
    """

    folder: str
    """The folder that holds the corpus."""
    kind: Kind
    """What the corpus holds: `"documents"`, `"examples"` or `"pairs"`."""
    records: int
    """The number of documents, examples or pairs that were written."""
    tokens: int
    """The number of tokens that were written."""
    targets: int
    """The number of tokens that get loss."""
    shards: int
    """The number of shards, each of which is one `.bin` file with its index and any mask."""
    skipped: dict[str, int]
    """How many records were left out, for each reason."""

    def __fspath__(self) -> str:
        return self.folder


def tokenize(
    data: Any,
    destination: PathLike,
    tokenizer: Any,
    *,
    field: str | Mapping[str, str] | None = None,
    template: str | None = None,
    fields: Sequence[str] | None = None,
    chat: bool = False,
    chat_template: str | None = None,
    eos_id: int | None = None,
    parse_special_tokens: bool = False,
    limit: int | None = None,
    shard: tuple[int, int] = (0, 1),
    shard_tokens: int = 1 << 27,
    processes: int = 0,
    executor: Executor | None = None,
    config: str | None = None,
    split: str | None = None,
    revision: str | None = None,
    encoding: str | None = None,
    quoting: bool | None = None,
    document: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> Tokenized:
    """Tokenizes text, chats or preference pairs, and writes a corpus that `load` opens.

    Calling it again with the same arguments continues a run that was stopped, or verifies the
    checksums of one that finished.

    Args:
        data: A file, a folder, a glob or a list of them, with plain text, JSONL, JSON, CSV, TSV,
            Parquet, source code or Markdown. Or a hub data set as `owner/name`, a `datasets`
            object, or an iterable of strings or dicts.
        destination: The folder to write to. It must be new or empty, or hold this same run.
        tokenizer: A hub name, a folder, a `tokenizer.json`, or a tokenizer object.
        field: The field that holds the text, or a dict from role to field, such as `{"prompt":
            "question", "completion": "answer"}`. A field may be a path, such as `answers.0.text`,
            or a template, such as `{title}: {body}`. By default the first record is searched for
            `chosen` and `rejected`; `messages`; `prompt` and `completion`; `text`; and
            `instruction` and `output`, in that order.
        template: A template that joins fields into the text. It is another way to give one in
            `field`.
        fields: Names of fields whose texts are joined by spaces. With `template`, they stand for
            its `{field1}`, `{field2}` and so on.
        chat: Whether to turn a prompt and an answer that are plain text into a user's and an
            assistant's turn, and apply the chat template.
        chat_template: The Jinja source of a chat template to use instead of the tokenizer's own.
        eos_id: The id that ends each text. By default it is the tokenizer's.
        parse_special_tokens: Whether text such as `<|endoftext|>` in the data becomes that special
            token. By default it is tokenized as ordinary text.
        limit: If given, only this many records are read, for a trial.
        shard: `(i, n)` writes only part `i` of `n`, counting from 0, so that `n` jobs can share the
            work. All parts go into one folder.
        shard_tokens: The size of each token file. A file ends with the record that brings it to
            this many tokens.
        processes: How many worker processes to start, each using one core. With 0, this process
            does the work.
        executor: A `concurrent.futures.Executor` to do the work instead, such as a Dask client's
            `get_executor()`. It is left open. The corpus is the same with any workers.
        config: The configuration of a hub data set.
        split: The split of a hub data set or a `DatasetDict`. The default is `train`.
        revision: The branch, tag or commit of a hub data set.
        encoding: The encoding of text files that have no byte-order mark. The default is UTF-8.
        quoting: Whether quotes in CSV and TSV files enclose cells, or are just text. By default
            they enclose cells, and a file in which that is doubtful is an error.
        document: What one document of plain text is: a `"line"`, a `"paragraph"` or a `"file"`. By
            default it is a line of a `.txt` file, and a whole file of source code or Markdown.
        storage_options: Options for fsspec if the input is a URL, or `{"token": ...}` for the hub.
        progress: A function that is called with the amount done and the total. The total is None if
            it is not known.

    Returns:
        A `Tokenized`, with the folder and the counts of what was written and skipped.

    >>> import tempfile
    >>> from tokenizers import Tokenizer, models
    >>> words = Tokenizer(models.WordLevel({"<eos>": 0, "ping": 1, "pong": 2}))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     result = tokenize(["ping", "pong"], folder, words, eos_id=0)
    >>> result.kind, result.records, result.tokens
    ('documents', 2, 4)
    """
    folder = as_path(destination)
    part, parts = _checked_part(shard)
    shard_tokens = whole_number("shard_tokens", shard_tokens)
    if chat_template is not None and "{" not in str(chat_template):
        raise DataError(f"chat_template must be a template's Jinja source, not {chat_template!r}.")
    field = field_or_template(field, template, fields)
    records = open_records(
        data,
        config=config,
        split=split,
        revision=revision,
        encoding=encoding,
        quoting=quoting,
        document=document,
        access=access_with(storage_options),
    )
    if limit is not None:
        records = records.head(limit := whole_number("limit", limit))
    maker, roles = _item_maker(records, field, chat, chat_template)
    with chosen_executor(processes, executor) as pool:
        loaded = TextTokenizer(tokenizer, eos_id, parse_special_tokens)
        wanted = Manifest(
            kind=maker.kind,
            eos_id=loaded.eos_id,
            dtype=loaded.dtype,
            tokenizer={
                "name": loaded.name,
                "fingerprint": BatchEncoder(loaded, chat_template).fingerprint,
                "vocabulary": loaded.vocabulary,
            },
            input=records.fingerprint,
            options={
                "field": roles,
                "chat": bool(chat),
                "parse_special_tokens": bool(parse_special_tokens),
                "shard_tokens": shard_tokens,
                **({} if limit is None else {"limit": limit}),
                **({} if document is None else {"document": document}),
            },
            part=part,
            parts=parts,
        )
        recipe = TokenRecipe(copy.deepcopy(maker), loaded, chat_template)
        workers = Workers(recipe, pool, processes or 1) if pool else LocalThreads(recipe)
        with lock_for_writing(folder, wanted) as manifest:
            run = _Tokenizing(folder, manifest, records.share(part, parts))
            run.complete(maker, workers, progress, wanted.input)
    shards = manifest.shards
    return Tokenized(
        folder,
        manifest.kind,
        records=sum(each.documents for each in shards) // (2 if manifest.kind == "pairs" else 1),
        tokens=sum(each.tokens for each in shards),
        targets=sum(each.targets for each in shards),
        shards=len(shards),
        skipped=manifest.skipped,
    )


def _item_maker(
    records: Records, field: Any, chat: bool, chat_template: str | None
) -> tuple[ItemMaker, dict[str, str]]:
    """The first record decides the kind of corpus, and the field of each role."""
    if (first := records.first()) is None:
        raise DataError(f"{records.name} holds no records. Check the input.")
    templates = TemplateFields(field, first)
    roles = choose_fields(field, first := templates(first))
    maker = ItemMaker(roles, chat, chat_template is not None, templates)
    if maker.kind == "documents" and not field:
        maker.warn_of_ignored(first, [str(first.get(roles["text"]))])
    return maker, roles


def _checked_part(shard: Any) -> tuple[int, int]:
    if not isinstance(shard, tuple | list) or len(shard) != 2:
        raise DataError(f"shard must be (index, count), such as (0, 4), not {shard!r}.")
    part, parts = (
        whole_number("shard's index", shard[0], 0),
        whole_number("shard's count", shard[1]),
    )
    if not part < parts <= limits.MOST_PARTS:
        raise DataError(
            f"There is no shard {part}/{parts}. Parts count from 0, as in 0/4 to 3/4, and there "
            f"can be {limits.MOST_PARTS:,}."
        )
    return part, parts


class _Tokenizing:
    def __init__(self, folder: str, manifest: Manifest, records: Records) -> None:
        self._folder = folder
        self._manifest = manifest
        self._records = records

    def complete(
        self,
        maker: ItemMaker,
        workers: LocalThreads | Workers,
        progress: Progress | None,
        fingerprint: str,
    ) -> None:
        manifest = self._manifest
        # The new fingerprint is saved only after the input that was already read proves the same.
        input_changed, manifest.input = manifest.input != fingerprint, fingerprint
        after = Position(*manifest.read["position"]) if manifest.read else None
        if manifest.read and after and self._records.checksum(after) != manifest.read["checksum"]:
            raise different_run_error(self._folder, "input")
        only = manifest.options["field"].get("text")
        driver = Driver(self._records, only, maker, workers, Bookmark(after, manifest.skipped))
        if manifest.finished:
            with contextlib.closing(self._records.read(after, only)) as remaining:
                if next(remaining, None):
                    raise different_run_error(self._folder, "input")
            verify(self._folder, manifest)
        else:
            with contextlib.closing(driver.outcomes(progress)) as outcomes:
                self._write(outcomes)
        counts = driver.bookmark.skipped
        skipped = ", ".join(f"{count:,} {reason}" for reason, count in counts.items())
        fields = ", ".join(map(repr, manifest.options["field"].values()))
        if not manifest.shards and manifest.parts == 1:
            raise DataError(
                f"{self._records.name} has nothing to tokenize: its records are {skipped}. They "
                f"were read as {manifest.kind}, from {fields}. Name another field with --field, "
                "or check the roles of messages."
            )
        if input_changed or not manifest.finished:
            manifest.finished = True
            self._save(driver.bookmark)
        if skipped:
            example = f" One is at {driver.first_skipped}." if driver.first_skipped else ""
            warn(f"Records were skipped: {skipped}.{example} The fields read are {fields}.")

    def _write(self, results: Iterator[PlacedOutcome]) -> None:
        manifest = self._manifest
        step = 2 if manifest.kind == "pairs" else 1
        runs = cut_at_shards(results, manifest.options["shard_tokens"], step)
        for first in runs:
            name = f"{manifest.prefix}-{len(manifest.shards):05}"
            with ShardWriter(self._folder, name, manifest.dtype) as writer:
                for run in itertools.chain([first], runs):
                    writer.add(*run.encoded)
                    if run.shard_end:
                        break
                stored = writer.finish()
            manifest.shards.append(stored)
            if run.shard_end:  # The last shard is listed when the corpus is finished.
                self._save(run.shard_end)

    def _save(self, bookmark: Bookmark) -> None:
        position, self._manifest.skipped = bookmark
        if position:
            checksum = self._records.checksum(position)
            self._manifest.read = {"position": position, "checksum": checksum}
        save(self._folder, self._manifest)
