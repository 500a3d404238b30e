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

from jaxdata.cli import examples, options
from jaxdata.cli.output import printable, progress_bar
from jaxdata.errors import DataError, require, warn

_TRIED = 1000


def tokenize(
    inputs: Annotated[
        list[str],
        typer.Argument(
            help="Files of text, source code, Markdown, JSONL, JSON, CSV or Parquet, a folder or a "
            "glob; or a hub data set."
        ),
    ],
    output: Annotated[str, typer.Argument(help="A new folder. A run in it is continued.")],
    tokenizer: options.Tokenizer,
    field: Annotated[
        list[str] | None,
        typer.Option(
            help="The field with the text; or ROLE=FIELD, once for each of messages, prompt, "
            "completion, chosen, rejected, instruction or output. A field may be a path, as "
            "answers.0.text, or a template, as '{instruction}\\n{input}'."
        ),
    ] = None,
    template: options.Template = None,
    chat: Annotated[
        bool, typer.Option("--chat", help="Render plain prompts and answers as chat turns.")
    ] = False,
    chat_template: options.ChatTemplate = None,
    eos_id: Annotated[
        int | None, typer.Option(help="The id that ends each text; by default the tokenizer's.")
    ] = None,
    parse_special_tokens: Annotated[
        bool,
        typer.Option("--parse-special-tokens", help="Read special tokens in the text as tokens."),
    ] = False,
    dry_run: Annotated[
        bool,
        typer.Option(
            "--dry-run",
            help=f"Write nothing. Try the first {_TRIED:,} records, and show where the loss is.",
        ),
    ] = False,
    show: Annotated[
        int, typer.Option(min=1, metavar="N", help="The examples that --dry-run shows.")
    ] = 3,
    shard: Annotated[
        str, typer.Option(metavar="I/N", help="Write part I of N, from 0, into a common folder.")
    ] = "0/1",
    shard_tokens: Annotated[int, typer.Option(min=1, help="Tokens in each file.")] = 1 << 27,
    processes: Annotated[
        int, typer.Option(min=0, metavar="N", help="Tokenize in N processes, one for each core.")
    ] = 0,
    dask: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Tokenize on the cluster of this Dask scheduler."),
    ] = None,
    config: options.Config = None,
    split: options.Split = None,
    revision: options.Revision = None,
    encoding: options.Encoding = None,
    quoting: options.Quoting = None,
    document: Annotated[
        str | None,
        typer.Option(
            help="What a document of plain text is: line, paragraph or file. By default a line of "
            "a .txt, and a whole file of source code or Markdown."
        ),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Turn text, chats or preference pairs into token files."""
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
            print(examples.show(tokens.load(result), show, tokenizer, as_json))
        if not as_json:
            print(
                f"\nThe first {result.records:,} {result.kind} have {result.tokens:,} tokens, and "
                f"{result.targets:,} targets with loss. Nothing was written."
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
        distributed.comm.get_address_host_port(address)  # A client would take a minute to say so.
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
    """The arguments of `tokenize` that say where the text is."""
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
