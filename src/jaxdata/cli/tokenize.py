"""`jaxdata tokenize`."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Annotated

import typer

from jaxdata.cli.output import console, printable, progress_bar
from jaxdata.errors import DataError


def tokenize(
    inputs: Annotated[
        list[str],
        typer.Argument(
            help="Text, JSONL, JSON, CSV or Parquet files, a folder or a glob; or a hub data set."
        ),
    ],
    output: Annotated[str, typer.Argument(help="A new folder. A run in it is continued.")],
    tokenizer: Annotated[str, typer.Option(help="A hub name, a folder or a tokenizer.json.")],
    field: Annotated[
        list[str] | None,
        typer.Option(
            help="The field with the text; or ROLE=FIELD, once for each of messages, prompt, "
            "completion, chosen or rejected."
        ),
    ] = None,
    chat: Annotated[
        bool, typer.Option("--chat", help="Render plain prompts and answers as chat turns.")
    ] = False,
    chat_template: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="A Jinja file, instead of the tokenizer's."),
    ] = None,
    eos_id: Annotated[
        int | None, typer.Option(help="The id that ends each text; by default the tokenizer's.")
    ] = None,
    parse_special_tokens: Annotated[
        bool,
        typer.Option("--parse-special-tokens", help="Read special tokens in the text as tokens."),
    ] = False,
    shard: Annotated[
        str, typer.Option(metavar="I/N", help="Write part I of N, from 0, into a common folder.")
    ] = "0/1",
    shard_tokens: Annotated[int, typer.Option(min=1, help="Tokens in each file.")] = 1 << 27,
    config: Annotated[str | None, typer.Option(help="Of a hub data set.")] = None,
    split: Annotated[str | None, typer.Option(help="Of a hub data set; train by default.")] = None,
    revision: Annotated[str | None, typer.Option(help="Of a hub data set.")] = None,
    encoding: Annotated[str | None, typer.Option(help="Of text files; UTF-8 by default.")] = None,
    quoting: Annotated[
        bool | None,
        typer.Option(help="Whether quotes in CSV and TSV enclose cells, or are just text."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False,
) -> None:
    """Turn text, chats or preference pairs into token files."""
    if not (part := re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", shard)):
        raise DataError(f"--shard must be I/N, such as 0/4, not {shard!r}.")
    from jaxdata import tokens

    with progress_bar("Tokenizing", console(stderr=True)) as progress:
        result = tokens.tokenize(
            inputs[0] if len(inputs) == 1 else [Path(each) for each in inputs],
            output,
            tokenizer,
            field=_fields(field or []),
            chat=chat,
            chat_template=_template(chat_template) if chat_template else None,
            eos_id=eos_id,
            parse_special_tokens=parse_special_tokens,
            shard=(int(part[1]), int(part[2])),
            shard_tokens=shard_tokens,
            config=config,
            split=split,
            revision=revision,
            encoding=encoding,
            quoting=quoting,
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


def _fields(options: list[str]) -> dict[str, str]:
    fields = {}
    for option in options:
        role, name = option.split("=", 1) if "=" in option else ("text", option)
        if role in fields:
            raise DataError(f"--field names two fields for {role}. Give each role one field.")
        fields[role] = name
    return fields


def _template(path: Path) -> str:
    data = path.read_bytes()
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text. Save the template as UTF-8.") from None
