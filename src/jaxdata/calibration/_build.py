"""Builds a calibration set, from options or from a recipe."""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata._files.access import access_with
from jaxdata._loading.source import checked_indices
from jaxdata._text import tokenizers
from jaxdata._text.records.opening import open_records
from jaxdata._util import limits
from jaxdata._util.progress import Progress
from jaxdata._version import __version__
from jaxdata.calibration import _parts
from jaxdata.calibration._data import Data
from jaxdata.calibration._documents import Cleaner, Document
from jaxdata.calibration._encoder import DocumentEncoder
from jaxdata.calibration._job import Job, Row, TooLittle
from jaxdata.calibration._locating import best_folder, located
from jaxdata.calibration._revisions import load_tokenizer
from jaxdata.calibration._sampling import Sampler
from jaxdata.calibration._set import CalibrationSet, SampledTexts, checksum_of, padding_of
from jaxdata.calibration._strategies import STRATEGIES
from jaxdata.errors import DataError, check_choice, warn, whole_number

_OPTIONS = (
    *("num_samples", "length", "seed", "strategy"),
    *("separator", "bos", "min_length", "pad_id", "chat_template"),
)
_MOST_PADDING = 0.5


def build(
    data: Any,
    tokenizer: Any,
    *,
    num_samples: int = 128,
    length: int = 4096,
    seed: int | None = 0,
    strategy: str = "concat",
    separator: str = "\n",
    bos: str = "document",
    min_length: int = 1,
    pad_id: int | None = None,
    chat_template: str | None = None,
    parse_special_tokens: bool | None = None,
    config: str | None = None,
    split: str | None = None,
    revision: str | None = None,
    field: str | None = None,
    template: str | None = None,
    fields: Sequence[str] | None = None,
    text: Callable[[Mapping[str, Any]], Any] | None = None,
    limit: int | None = None,
    encoding: str | None = None,
    quoting: bool | None = None,
    document: str | None = None,
    tokenizer_revision: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> CalibrationSet:
    """Draws a calibration set from a data set, and tokenizes only the text that it needs.

    Args:
        data: Files of text, a hub id, a registered name, a `datasets` object, or a list of strings
            or dicts. For a mixture, give a dict from each data set to its share of the rows. Wrap a
            data set in `Data` to give it options that override those given here.
        tokenizer: A hub name, a folder, a `tokenizer.json`, or a tokenizer object.
        num_samples: The number of rows. It is an error if the data has too little text for them.
        length: The number of tokens in each row.
        seed: Chooses the random sample. With None, documents are taken in the data's order.
        strategy: How documents become rows. `"concat"` joins them and cuts the result into rows.
            `"windows"` takes random stretches of the text. `"documents"` gives each document a row
            of its own, which is truncated or padded.
        separator: The text that is added to each document, after its trailing whitespace is
            removed. Chats get none.
        bos: Where the BOS token goes. With `"document"`, each document gets the tokenizer's usual
            special tokens. With `"row"`, each row starts with BOS instead.
        min_length: Documents with fewer tokens than this are skipped. If it is at least `length`,
            each row of `"windows"` lies within one document.
        pad_id: The id with which rows are padded. The default is the tokenizer's padding id, or
            else its end-of-text id, or else 0.
        chat_template: The text of a Jinja chat template to use instead of the tokenizer's own.
        parse_special_tokens: Whether text such as `<|endoftext|>` becomes that special token, or
            stays ordinary text. By default, the tokenizer's own setting decides.
        config: The configuration (subset) of a data set on the hub.
        split: The split of a hub data set or a `DatasetDict`. The default is `"train"`.
        revision: The branch, tag or commit of a data set on the hub.
        field: The field that holds the text, or a list of messages. It may be a path, such as
            `answers.0.text`, or a template, such as `{input} {output}`. The default is the first of
            `text`, `messages` and `conversations` that is not null or empty.
        template: A template of fields. This is the same as giving that template as `field`.
        fields: Several fields whose texts are joined. With a `template`, they fill its `{field1}`,
            `{field2}` and so on, as in `tokens.tokenize`.
        text: A function to use instead of a field. It gets a record, and returns text, a list of
            messages, or None to skip the record.
        limit: The largest number of documents to draw from each data set.
        encoding: The encoding of text files. The default is UTF-8.
        quoting: Whether quotes in CSV and TSV files enclose cells or are just text, as in
            `tokens.tokenize`.
        document: What one document of plain text is: a `"line"`, a `"paragraph"` or a `"file"`. By
            default, it is a line of a `.txt` file, and a whole file of source code or Markdown.
        tokenizer_revision: The branch, tag or commit of a tokenizer that is given by its hub name.
        storage_options: Options for fsspec, such as credentials, or `{"token": ...}` for the hub.
        progress: A function that is called with the number of rows done so far, and their total.

    Returns:
        A `CalibrationSet` with exactly `num_samples` rows of `length` tokens.
    """
    check_choice("strategy", strategy, STRATEGIES)
    check_choice("bos", bos, ("document", "row"))
    num_samples, length = whole_number("num_samples", num_samples), whole_number("length", length)
    most_rows, most_tokens = limits.MOST_CALIBRATION_ROWS, limits.MOST_CALIBRATION_TOKENS
    if num_samples > most_rows or num_samples * length > most_tokens:
        raise DataError(
            f"A calibration set holds at most {most_rows:,} rows and {most_tokens:,} tokens, not "
            f"{num_samples:,} rows of {length:,}. Lower num_samples or length."
        )
    min_length = whole_number("min_length", min_length, 0)
    seed = None if seed is None else whole_number("seed", seed, 0)
    if not isinstance(separator, str):
        raise DataError(f"separator must be text, such as '\\n\\n', not {separator!r}.")
    if not isinstance(chat_template, str | None):
        raise DataError(f"chat_template must be the text of a template, not {chat_template!r}.")
    if not isinstance(parse_special_tokens, bool | None):
        raise DataError(f"parse_special_tokens must be a bool, not {parse_special_tokens!r}.")
    access = access_with(storage_options)
    hub: dict[str, Any] = {"config": config, "split": split, "revision": revision}
    reading: dict[str, Any] = {"limit": limit, "encoding": encoding, "quoting": quoting}
    reading["document"] = document
    whole = Data(data, field=field, template=template, fields=fields, text=text, **hub, **reading)
    shares = _parts.shares_of(whole)
    for part, _ in shares:
        check_choice("strategy", own := _own(part.strategy, strategy), STRATEGIES)
        if seed is None and own == "windows":
            raise DataError("Windows are drawn at random. Give a seed, or strategy='concat'.")
    owners = np.array(_parts.owners([share for _, share in shares], num_samples))

    tokenizer, commit = load_tokenizer(tokenizer, tokenizer_revision)
    encoder = DocumentEncoder(tokenizer, bos == "row", chat_template, parse_special_tokens)
    pad_id, start = encoder.pad_id(pad_id), len(encoder.row_start)
    whole_number("With bos='row', length", length, start + 1)
    input_ids = np.full((num_samples, length), pad_id, np.int32)
    input_ids[:, :start] = encoder.row_start
    mask = np.zeros_like(input_ids)
    texts, parts, done = hashlib.sha256(), [], 0
    sources: list[list[Document]] = [[]] * num_samples
    for number, (part, share) in enumerate(shares):
        names = "config", "split", "revision", "encoding", "quoting", "document"
        records = open_records(
            part.data, **{name: getattr(part, name) for name in names}, access=access
        )
        clean = Cleaner(part, _own(part.separator, separator), encoder.render)
        sampler, places = Sampler(records, clean, seed, number), np.flatnonzero(owners == number)
        size, shortest = (len(places), length - start), max(_own(part.min_length, min_length), 1)
        name = records.name
        if len(shares) > 1:
            given = os.fspath(part.data) if isinstance(part.data, str | os.PathLike) else name
            name = f"{given} (data set {number + 1}, whose share is {len(places):,} rows)"
        job = Job(sampler, encoder, *size, shortest, part.limit, name)
        counts = {"share": share, "rows": len(places), "documents": 0, "cut": 0}
        for row, place in zip(
            _rows(_own(part.strategy, strategy), job, clean), places, strict=True
        ):
            input_ids[place, start : start + len(row.ids)] = row.ids
            mask[place, : start + len(row.ids)] = 1
            texts.update("".join(each.text for each in row.documents).encode(errors="replace"))
            sources[place] = [row.continued, *row.documents] if row.continued else row.documents
            counts["documents"] += len(row.documents)
            counts["cut"] += row.is_cut
            if progress:
                progress(done := done + 1, num_samples)
        counts["padding"] = padding_of(mask[places])
        if num_samples > 1:  # A single row is for inspecting a document, not for calibrating.
            _warn_of_padding(counts["padding"], name, length)
        if counts["cut"] > 3:
            _warn_of_equal_rows(input_ids[places], name)
        notes = {"dropped": _dropped(job, clean), "checksum": checksum_of(input_ids[places])}
        parts.append(_parts.described(part, records) | counts | notes)

    values = num_samples, length, seed, strategy, separator, bos, min_length, pad_id, chat_template
    recipe = {
        "data": parts,
        "tokenizer": encoder.name,
        **dict(zip(_OPTIONS, values, strict=True)),
        "padding": padding_of(mask),
        "checksum": checksum_of(input_ids),
        "text_checksum": texts.hexdigest(),
        "versions": {"jaxdata": __version__, "tokenizers": tokenizers.library().__version__},
    }
    if parse_special_tokens is not None:
        recipe["parse_special_tokens"] = parse_special_tokens
    if commit:
        recipe["tokenizer_revision"] = commit
    if folder := best_folder(recipe, [os.curdir]):
        recipe["folder"] = folder
    arrays = {"input_ids": input_ids, "attention_mask": mask}
    return CalibrationSet(arrays, recipe, _numbered(sources))


def _own(value: Any, default: Any) -> Any:
    return default if value is None else value


def _numbered(sources: list[list[Document]]) -> SampledTexts:
    """Two records with the same text are two documents, so they are told apart by identity."""
    texts = {id(document): document.text for row in sources for document in row}
    numbers = {key: number for number, key in enumerate(texts)}
    return SampledTexts(list(texts.values()), [[numbers[id(d)] for d in row] for row in sources])


def _warn_of_padding(share: float, name: str, length: int) -> None:
    if share > _MOST_PADDING:
        warn(
            f"{name}: its rows are {share:.1%} padding, as its documents fill only "
            f"{(1 - share) * length:,.0f} of {length:,} tokens on average. A quantizer that has no "
            "mask would calibrate mostly on that. Use strategy='concat', lower length, or raise "
            "min_length; of plain text, document='paragraph' or 'file' makes longer documents."
        )


def _warn_of_equal_rows(rows: np.ndarray, name: str) -> None:
    if 4 * (distinct := len({row.tobytes() for row in rows})) <= len(rows):
        warn(
            f"{name}: only {distinct:,} of its {len(rows):,} rows differ, because its documents "
            f"start alike, as with a system prompt, and are cut after {rows.shape[1]:,} tokens. "
            "Raise length, or use strategy='concat' or 'windows'."
        )


def _rows(strategy: str, job: Job, clean: Cleaner) -> Iterator[Row]:
    try:
        yield from STRATEGIES[strategy](job)
    except TooLittle as error:
        causes = [f"{count:,} because {cause}" for cause, count in _dropped(job, clean).items()]
        notes = f" Records that were passed over: {'; '.join(causes)}." if causes else ""
        notes += f" limit allows {job.limit:,} documents." if job.limit else ""
        raise DataError(
            f"{job.name} has too little text: {error}.{notes} Give more text, or lower "
            "num_samples (--num-samples) or length."
        ) from None


def _dropped(job: Job, clean: Cleaner) -> dict[str, int]:
    short = {f"it has fewer than {job.min_length:,} tokens": job.supply.too_short}
    return {cause: count for cause, count in {**clean.dropped, **short}.items() if count}


def rebuild(
    recipe: Mapping[str, Any],
    *,
    data: Any = None,
    tokenizer: Any = None,
    text: Any = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> CalibrationSet:
    """Builds a calibration set again from its recipe.

    Relative paths are looked for in the recipe's `folder`, and then in the working directory.

    Args:
        recipe: The `recipe` of a set, or what `read_recipe` returns.
        data: The data, if it has moved or was only in memory. For a mixture, give a list with an
            item for each data set, in which None keeps the recipe's own.
        tokenizer: The tokenizer, if it has moved, was only in memory, or was loaded with options.
        text: The function that `build` was given as `text`, since a recipe holds no code. For a
            mixture, it may be a list with an item for each data set.
        storage_options: Options for fsspec, such as credentials, or `{"token": ...}` for the hub.
        progress: A function that is called with the number of rows done so far, and their total.

    Returns:
        A new `CalibrationSet`. Compare its `checksum` with the recipe's to see whether the rows are
        the same.
    """
    try:
        parts = recipe["data"]
        given = [data] * len(parts) if data is None or len(parts) == 1 else data
        if not isinstance(given, list | tuple) or len(given) != len(parts):
            raise DataError(f"The recipe mixes {len(parts)} data sets. Give data for each.")
        functions, folder = _parts.functions_for(parts, text), recipe.get("folder")
        mixture = {
            _parts.from_recipe(part, each, function, folder): float(part["share"])
            for part, each, function in zip(parts, given, functions, strict=True)
        }
        options = {name: recipe[name] for name in _OPTIONS}
        options["parse_special_tokens"] = recipe.get("parse_special_tokens")
        if tokenizer is None:
            options["tokenizer_revision"] = commit = recipe.get("tokenizer_revision")
            tokenizer = recipe["tokenizer"]
            if commit is None:
                tokenizer = located(tokenizer, folder)
            elif os.path.exists(tokenizer):  # A local copy under that name is preferred.
                del options["tokenizer_revision"]
        if (selected := recipe.get("selected")) is not None:
            selected = checked_indices(selected, options["num_samples"])
    except DataError:
        raise
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        raise DataError(
            f"This is not a recipe ({type(error).__name__}: {error}). Give a set's whole .recipe."
        ) from error
    if not tokenizer:
        raise DataError("The set's tokenizer was only in memory. Give the tokenizer again.")
    rows = build(mixture, tokenizer, **options, storage_options=storage_options, progress=progress)
    return rows if selected is None else rows[selected]
