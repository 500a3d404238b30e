"""`jaxdata tokenize`."""

import contextlib
import dataclasses
import functools
import json
import re
import tempfile
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from jaxdata.cli import options
from jaxdata.cli.output import printable, progress_bar
from jaxdata.cli.show import show_examples
from jaxdata.errors import DataError, require, warn

_TRIED = 1000


def tokenize(
    inputs: Annotated[
        list[str],
        typer.Argument(
            help="The input: files of text, source code, Markdown, JSONL, JSON, CSV or Parquet; a "
            "folder or a quoted glob of them; or a hub data set as owner/name."
        ),
    ],
    output: Annotated[
        str, typer.Argument(help="The folder to write to. It must be new, or hold this same run.")
    ],
    tokenizer: options.Tokenizer,
    field: Annotated[
        list[str] | None,
        typer.Option(
            help="Names the field that holds the text. For fine-tuning, give ROLE=FIELD once for "
            "each role: messages, prompt, completion, chosen, rejected, instruction or output. "
            "A field may be a path, such as answers.0.text, or a template, such as "
            "'{instruction}\\n{input}'. By default the first record's fields decide."
        ),
    ] = None,
    template: options.Template = None,
    chat: Annotated[
        bool,
        typer.Option(
            "--chat",
            help="Turn prompts and answers that are plain text into a user's and an assistant's "
            "turn, and apply the chat template.",
        ),
    ] = False,
    chat_template: options.ChatTemplate = None,
    eos_id: Annotated[
        int | None,
        typer.Option(help="The id that ends each text. By default it is the tokenizer's."),
    ] = None,
    parse_special_tokens: Annotated[
        bool,
        typer.Option(
            "--parse-special-tokens",
            help="Turn special tokens that the data spells out into their ids. By default they are "
            "tokenized as ordinary text.",
        ),
    ] = False,
    dry_run: Annotated[
        bool,
        typer.Option(
            "--dry-run",
            help=f"Write nothing. Tokenize the first {_TRIED:,} records, and show which tokens of "
            "a few of them get loss.",
        ),
    ] = False,
    show: Annotated[
        int, typer.Option(min=1, metavar="N", help="How many examples --dry-run shows.")
    ] = 3,
    shard: Annotated[
        str,
        typer.Option(
            metavar="I/N",
            help="Write only part I of N, counting from 0, so that N jobs can share the work. All "
            "parts go into one folder.",
        ),
    ] = "0/1",
    shard_tokens: Annotated[
        int,
        typer.Option(
            min=1, help="About how many tokens each file holds. A crash loses at most one file."
        ),
    ] = 1 << 27,
    processes: Annotated[
        int,
        typer.Option(
            min=0,
            metavar="N",
            help="Tokenize in N processes, each using one core. For chats, set it to the number of "
            "cores. With 0, one process does the work, and only the tokenizer uses all cores.",
        ),
    ] = 0,
    dask: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS",
            help="Tokenize on a Dask cluster, whose scheduler is at this address.",
        ),
    ] = None,
    config: options.Config = None,
    split: options.Split = None,
    revision: options.Revision = None,
    encoding: options.Encoding = None,
    quoting: options.Quoting = None,
    document: Annotated[
        str | None,
        typer.Option(
            help="What one document of plain text is: line, paragraph or file. By default it is a "
            "line of a .txt file, and a whole file of source code or Markdown."
        ),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Turn text, chats or preference pairs into token files.

    The fields of the first record decide what is made. A text field gives plain documents.
    Messages, or a prompt and a completion, give examples with loss only on the answers. Chosen
    and rejected answers give preference pairs. Open the result with tokens.load.

    If a run is stopped, give the same command again to continue it.

    \b
    Examples:
      jaxdata tokenize 'crawl/*.jsonl' data/train --tokenizer ./model
      jaxdata tokenize chats.jsonl data/sft --tokenizer ./model --dry-run
    """
    if not (part := re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", shard)):
        raise DataError(f"--shard must be I/N, such as 0/4, not {shard!r}.")
    if processes and dask is not None:
        raise DataError("--processes and --dask each say where the work is done. Give only one.")
    from jaxdata import tokens

    run = functools.partial(
        tokens.tokenize,
        options.one_or_paths(inputs),
        tokenizer=tokenizer,
        **_fields(field or [], template),
        chat=chat,
        chat_template=options.read_template(chat_template),
        eos_id=eos_id,
        parse_special_tokens=parse_special_tokens,
        config=config,
        split=split,
        revision=revision,
        encoding=encoding,
        quoting=quoting,
        document=document,
    )
    if dry_run:
        with tempfile.TemporaryDirectory() as folder:
            result = run(destination=folder, limit=max(show, _TRIED))
            print(show_examples(tokens.load(result), show, tokenizer, as_json))
        if not as_json:
            print(
                f"\nThis trial made {result.tokens:,} tokens, with loss on {result.targets:,} "
                f"targets, from the first {result.records:,} of the records. Nothing was written."
            )
        return
    with _cluster(dask) as executor, progress_bar("Tokenizing") as progress:
        result = run(
            destination=output,
            shard=(int(part[1]), int(part[2])),
            shard_tokens=shard_tokens,
            processes=processes,
            executor=executor,
            progress=progress,
        )
    if as_json:
        print(json.dumps(dataclasses.asdict(result), indent=2))
        return
    facts = {
        "folder": printable(result.folder) + (f" (part {shard})" if int(part[2]) > 1 else ""),
        result.kind: f"{result.records:,}",
        "tokens": f"{result.tokens:,}",
        "targets": f"{result.targets:,}",
        "shards": f"{result.shards:,}",
        "skipped": f"{sum(result.skipped.values()):,}",
    }
    print("\n".join(f"{name:<11}{value}" for name, value in facts.items()))


@contextlib.contextmanager
def _cluster(address: str | None) -> Iterator[Any]:
    """The executor of a running Dask cluster, which is left running."""
    if address is None:
        yield None
        return
    distributed = require("distributed", "dask", "--dask")
    try:
        distributed.comm.get_address_host_port(address)  # Refuses a malformed address at once.
        client = distributed.Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise DataError(
            f"No Dask scheduler answers at {address!r}: {error}. Start one, and give the address "
            "that it prints, such as tcp://HOST:8786."
        ) from error
    with client:
        if not client.nthreads():
            warn(f"The Dask cluster at {address} has no workers yet. Waiting for them.")
        try:
            yield client.get_executor(pure=False)
        except distributed.KilledWorker as error:
            raise DataError(
                f"{error} If the workers ran out of memory, give each more. Run the same command "
                "again to continue."
            ) from error


def _fields(given: list[str], template: str | None) -> dict[str, Any]:
    """Turns --field and --template into the `field`, `template` and `fields` of `tokenize`."""
    roles: dict[str, list[str]] = {}
    for option in given:
        role, name = option.split("=", 1) if re.match(r"\w+=", option) else ("text", option)
        roles.setdefault(role, []).append(name)
    joins = template is not None or len(roles.get("text", ())) > 1
    joined = roles.pop("text", None) if joins else None
    for role, names in roles.items():
        if len(names) > 1:
            raise DataError(f"--field names two fields for {role}. Give each role one field.")
    return {
        "field": {role: options.field_name(names[0]) for role, names in roles.items()},
        "template": None if template is None else options.unescaped(template),
        "fields": joined,
    }
