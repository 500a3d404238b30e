"""`jaxdata calibration list | build | check`."""

import json
from typing import Annotated, Any

import typer

from jaxdata.cli import options
from jaxdata.cli.output import complain, printable, progress_bar, table
from jaxdata.errors import DataError

app = typer.Typer(help="Make and check calibration sets for quantization.", no_args_is_help=True)
NumSamples = Annotated[int, typer.Option(help="Rows.")]
Length = Annotated[int, typer.Option(help="Tokens in a row.")]
Seed = Annotated[int, typer.Option(help="For drawing from all of the data.")]
InOrder = Annotated[bool, typer.Option("--in-order", help="Keep the data's order, with no seed.")]
Strategy = Annotated[str, typer.Option(help="concat, windows or documents.")]


@app.command("list")
def list_names(as_json: options.Json = False) -> None:
    """Show the data sets that go by a name."""
    from jaxdata import calibration

    entries = calibration.registered()
    rows = [(name, e.title, str(e.data.data), e.url or "") for name, e in entries.items()]
    header = "name", "title", "data", "url"
    listing = [dict(zip(header, row, strict=True)) for row in rows]
    print(json.dumps(listing, indent=2) if as_json else table([header, *rows]))


@app.command()
def build(
    data: Annotated[list[str], typer.Argument(help="A name, a hub id, or files of text.")],
    output: Annotated[str, typer.Argument(help="The .safetensors file to write.")],
    tokenizer: options.Tokenizer,
    num_samples: NumSamples = 128,
    length: Length = 4096,
    seed: Seed = 0,
    in_order: InOrder = False,
    strategy: Strategy = "concat",
    share: Annotated[
        list[float] | None, typer.Option(help="Once for each data set: its share of the rows.")
    ] = None,
    field: Annotated[
        list[str] | None,
        typer.Option(
            help="The field with the text or the chat, or a template such as "
            "'{input}\\n{output}'. Several are joined."
        ),
    ] = None,
    template: options.Template = None,
    separator: Annotated[str, typer.Option(help="Follows each document.")] = "\\n",
    bos: Annotated[str, typer.Option(help="Once a document, or once a row.")] = "document",
    min_length: Annotated[int, typer.Option(help="Pass over documents of fewer tokens.")] = 1,
    limit: Annotated[int | None, typer.Option(help="The most documents to draw.")] = None,
    pad_id: Annotated[int | None, typer.Option(help="By default the tokenizer's.")] = None,
    chat_template: options.ChatTemplate = None,
    parse_special_tokens: Annotated[
        bool | None,
        typer.Option(
            help="Read special tokens in the text as tokens. By default, as the tokenizer does."
        ),
    ] = None,
    config: options.Config = None,
    split: options.Split = None,
    revision: options.Revision = None,
    encoding: options.Encoding = None,
    quoting: options.Quoting = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Draw rows of tokens, and save them with their recipe."""
    from jaxdata import calibration
    from jaxdata._files.destinations import check_new_file
    from jaxdata._text.records.formats.table import format_of

    if format_of(output):
        raise DataError(f"{output} is named like a file of text. Give the file to write last.")
    check_new_file(output, overwrite=overwrite)
    joins = template is not None or len(field or ()) > 1
    with progress_bar("Building") as progress:
        rows = calibration.build(
            _data(data, share),
            tokenizer,
            num_samples=num_samples,
            length=length,
            seed=None if in_order else seed,
            strategy=strategy,
            separator=options.unescaped(separator),
            bos=bos,
            min_length=min_length,
            pad_id=pad_id,
            chat_template=options.read_template(chat_template),
            parse_special_tokens=parse_special_tokens,
            config=config,
            split=split,
            revision=revision,
            field=options.field_name(field[0]) if field and not joins else None,
            template=None if template is None else options.unescaped(template),
            fields=field if field and joins else None,
            limit=limit,
            encoding=encoding,
            quoting=quoting,
            progress=progress,
        )
    rows.save(output, overwrite=overwrite)
    summary = f"{describe_recipe(rows.recipe)}\n\nWrote {printable(output)}."
    print(json.dumps(rows.recipe, indent=2) if as_json else summary)


def _data(inputs: list[str], shares: list[float] | None) -> Any:
    from jaxdata import calibration
    from jaxdata._files.hub.ids import is_hub_id

    named = any(each in calibration.registered() or is_hub_id(each) for each in inputs)
    if not shares and not (named and len(inputs) > 1):
        return options.one_or_paths(inputs)
    if len(shares or ()) != len(inputs):
        raise DataError(f"Give --share once for each of the {len(inputs)} data sets.")
    return dict(zip(map(calibration.Data, inputs), shares or (), strict=True))


@app.command()
def check(
    targets: Annotated[
        list[str] | None,
        typer.Argument(help="Saved sets, recipes in JSON, or names. By default, all the names."),
    ] = None,
    tokenizer: Annotated[
        str | None, typer.Option(help="For names; or instead of a recipe's own.")
    ] = None,
    data: Annotated[
        list[str] | None, typer.Option(help="Where a recipe's data is now, once for each part.")
    ] = None,
    num_samples: NumSamples = 128,
    length: Length = 4096,
    seed: Seed = 0,
    in_order: InOrder = False,
    strategy: Strategy = "concat",
) -> None:
    """Build saved sets again and compare them; or build named data sets and print checksums."""
    from jaxdata import calibration

    names = calibration.registered()
    has_names = not targets or bool(names.keys() & targets)
    if tokenizer is None and has_names:
        raise DataError("Checksums depend on the tokenizer. Give --tokenizer, or a saved set.")
    settings: dict[str, Any] = {"num_samples": num_samples, "length": length, "strategy": strategy}
    settings["seed"] = None if in_order else seed
    if data and has_names:
        raise DataError("--data is for saved sets and recipes. Check names without it.")
    failed = False
    for target in targets or names:
        try:
            with progress_bar(target) as progress:
                if target in names:
                    rows = calibration.build(target, tokenizer, **settings, progress=progress)
                    verdict = f"{rows.checksum}, text {rows.text_checksum}"
                else:
                    recipe = _recipe(target)
                    rows = calibration.rebuild(
                        recipe, data=_moved(data, recipe), tokenizer=tokenizer, progress=progress
                    )
                    verdict = _compared(recipe, rows.recipe)
                    failed |= rows.checksum != recipe.get("checksum")
            print(printable(f"{target}: {verdict}"), flush=True)
        except DataError as error:  # One gated set should not hide the others' results.
            complain("error", f"{target}: {error}")
            failed = True
    raise typer.Exit(failed)


def _moved(data: list[str] | None, recipe: dict[str, Any]) -> Any:
    """Several are the parts of a mixture, or else the paths of one data set."""
    is_mixture = isinstance(parts := recipe.get("data"), list) and len(parts) > 1
    return (data if is_mixture else options.one_or_paths(data)) if data else None


def _recipe(path: str) -> dict[str, Any]:
    from jaxdata import calibration
    from jaxdata._files.decoding import read_json
    from jaxdata._files.find import find_file
    from jaxdata._util.parsing import parsing

    if (file := find_file(path)) is None:
        names = ", ".join(calibration.registered())
        raise DataError(f"{path} is no file, and no registered name. Give a saved set, or {names}.")
    if not path.lower().endswith(".json") or calibration.is_saved_set(path):
        return calibration.load(path).recipe
    with parsing(path, "a recipe"):
        return read_json(file, dict[str, Any])


def _compared(old: dict[str, Any], new: dict[str, Any]) -> str:
    if new["checksum"] == old.get("checksum"):
        return f"matches {new['checksum']}"
    cause = "tokenizer" if new["text_checksum"] == old.get("text_checksum") else "data or tokenizer"
    return f"DIFFERS, {new['checksum']} and not {old.get('checksum')}; the {cause} has changed"


def describe_recipe(recipe: dict[str, Any]) -> str:
    rows = [("rows", f"{recipe['num_samples']:,} x {recipe['length']:,}, by {recipe['strategy']}")]
    for part in recipe["data"]:
        notes = [f"{name}={value!r}" for name, value in part["options"].items()]
        notes += [f"{part['rows']:,} rows from {part['documents']:,} documents"]
        notes += [f"{part['cut']:,} cut"] * bool(part["cut"])
        notes += [f"{n:,} passed over because {why}" for why, n in part["dropped"].items()]
        rows.append(("data", f"{part['data'] or part.get('in_memory')}: {', '.join(notes)}"))
    names = "tokenizer", "seed", "checksum", "text_checksum"
    return table([*rows, *((name, str(recipe[name])) for name in names)])
