"""`jaxdata calibration list | build | check`."""

import json
import os
from typing import Annotated, Any

import typer

from jaxdata.cli import options
from jaxdata.cli.output import complain, printable, progress_bar, table
from jaxdata.errors import DataError, warn

_NEVER_WITH_EQUALS = ("strategy", "document", "min_length", "limit", "encoding")

app = typer.Typer(help="Make and check calibration sets for quantization.", no_args_is_help=True)
NumSamples = Annotated[int, typer.Option(help="Rows.")]
Length = Annotated[int, typer.Option(help="Tokens in a row.")]
Seed = Annotated[int, typer.Option(help="For drawing from all of the data.")]
InOrder = Annotated[bool, typer.Option("--in-order", help="Keep the data's order, with no seed.")]
Strategy = Annotated[str, typer.Option(help="concat, windows or documents.")]


def _each(help: str, metavar: str = "TEXT") -> Any:
    """An option that one data set of a mixture may have to itself."""
    return typer.Option(help=help, metavar=f"[DATA=]{metavar}")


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
    output: Annotated[str, typer.Argument(help="The .safetensors, .pt or .npz file to write.")],
    tokenizer: options.Tokenizer,
    num_samples: NumSamples = 128,
    length: Length = 4096,
    seed: Seed = 0,
    in_order: InOrder = False,
    strategy: Annotated[
        list[str] | None, _each("concat (the default), windows or documents.")
    ] = None,
    share: Annotated[
        list[float] | None, typer.Option(help="Once for each data set: its share of the rows.")
    ] = None,
    field: Annotated[
        list[str] | None,
        _each(
            "The field with the text or the chat, or a template such as "
            "'{input}\\n{output}'. Several are joined."
        ),
    ] = None,
    template: Annotated[
        list[str] | None, _each("Another spelling of a template in --field.")
    ] = None,
    document: Annotated[
        list[str] | None,
        _each(
            "What a document of plain text is: line, paragraph or file. By default a line of a "
            ".txt, and a whole file of source code or Markdown."
        ),
    ] = None,
    separator: Annotated[list[str] | None, _each("Follows each document; \\n by default.")] = None,
    bos: Annotated[str, typer.Option(help="Once a document, or once a row.")] = "document",
    min_length: Annotated[
        list[str] | None, _each("Pass over documents of fewer tokens.", "N")
    ] = None,
    limit: Annotated[list[str] | None, _each("The most documents to draw.", "N")] = None,
    pad_id: Annotated[int | None, typer.Option(help="By default the tokenizer's.")] = None,
    chat_template: options.ChatTemplate = None,
    parse_special_tokens: Annotated[
        bool | None,
        typer.Option(
            help="Read special tokens in the text as tokens. By default, as the tokenizer does."
        ),
    ] = None,
    tokenizer_revision: Annotated[
        str | None, typer.Option(help="A branch, tag or commit of a tokenizer on the hub.")
    ] = None,
    config: Annotated[list[str] | None, _each("Of a hub data set.")] = None,
    split: Annotated[
        list[str] | None, _each("Of a hub data set or a saved DatasetDict; train by default.")
    ] = None,
    revision: Annotated[list[str] | None, _each("Of a hub data set.")] = None,
    encoding: Annotated[list[str] | None, _each("Of text files; UTF-8 by default.")] = None,
    quoting: options.Quoting = None,
    texts: Annotated[bool, typer.Option("--texts", help="Also save the sampled texts.")] = False,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Draw rows of tokens, and save them with their recipe.

    In a mixture, DATA= gives an option to one data set, which is named as it was typed or by its
    number from 1: --strategy chats.jsonl=documents --field 2=content.
    """
    from jaxdata import calibration
    from jaxdata._files.destinations import check_new_file
    from jaxdata._text.records.formats.table import format_of, is_source

    # The user may have forgotten the output, so that the last input stands in its place.
    is_input = is_source(output) and os.path.exists(output) and not calibration.is_saved_set(output)
    if format_of(output) or is_input:
        raise DataError(
            f"{output} is named like a file of text. Give the file to write last, and end its name "
            "in .safetensors, .pt or .npz."
        )
    check_new_file(output, overwrite=overwrite)
    given = {"strategy": strategy, "field": field, "template": template, "document": document}
    given |= {"separator": separator, "min_length": min_length, "limit": limit}
    given |= {"config": config, "split": split, "revision": revision, "encoding": encoding}
    common, *own = map(_arguments, _by_part(given, data, is_mixture=len(share or ()) > 1))
    with progress_bar("Building") as progress:
        try:
            rows = calibration.build(
                _data(data, share, own),
                tokenizer,
                num_samples=num_samples,
                length=length,
                seed=None if in_order else seed,
                bos=bos,
                pad_id=pad_id,
                chat_template=options.read_template(chat_template),
                parse_special_tokens=parse_special_tokens,
                tokenizer_revision=tokenizer_revision,
                quoting=quoting,
                progress=progress,
                **common,
            )
        except DataError as error:
            if len(data) > 1 and "there is no field" in str(error):
                error.args = (f"{error} For one data set alone, give --field {data[-1]}=NAME.",)
            raise
    rows.save(output, texts=texts, overwrite=overwrite)
    summary = f"{describe_recipe(rows.recipe)}\n\nWrote {printable(output)}."
    print(json.dumps(rows.recipe, indent=2) if as_json else summary)


def _by_part(
    given: dict[str, list[str] | None], inputs: list[str], is_mixture: bool
) -> list[dict[str, list[str]]]:
    """The values that are for all data sets, and then those that are for each."""
    found: list[dict[str, list[str]]] = [{} for _ in range(len(inputs) + 1)]
    for name, values in given.items():
        flag = f"--{name.replace('_', '-')}"
        for value in values or ():
            owners, value = _owners(value, inputs)
            for owner in owners:
                found[owner].setdefault(name, []).append(value)
            if owners == [0] and "=" in value and name in _NEVER_WITH_EQUALS:
                raise DataError(
                    f"{flag} {value} names no data set. Before the =, give one of "
                    f"{', '.join(inputs)}, or its number from 1."
                )
        if is_mixture and name != "field" and len(set(plain := found[0].get(name, []))) > 1:
            warn(
                f"{flag} is given several times, and the last holds for all data sets. To give "
                f"each its own, write {flag} {inputs[0]}={plain[0]}."
            )
    return found


def _owners(value: str, inputs: list[str]) -> tuple[list[int], str]:
    """The numbers of the inputs that a value starts with, or else 0; and the rest of it."""
    # A path may itself hold a =, as in lang=en/, so the longest name wins.
    for at in reversed([at for at, each in enumerate(value) if each == "=" and at]):
        name = os.path.normpath(value[:at])  # So `src` names the input `src/`.
        if numbers := [n for n, each in enumerate(inputs, 1) if os.path.normpath(each) == name]:
            return numbers, value[at + 1 :]
    for number in range(1, len(inputs) + 1) if len(inputs) > 1 else ():
        if value.startswith(f"{number}="):
            return [number], value.partition("=")[2]
    return [0], value


def _arguments(values: dict[str, list[str]]) -> dict[str, Any]:
    """For `build` or `Data`. Several fields are joined; of any other option, the last holds."""
    found: dict[str, Any] = {name: each[-1] for name, each in values.items() if name != "field"}
    for name in found.keys() & {"template", "separator"}:
        found[name] = options.unescaped(found[name])
    for name in found.keys() & {"limit", "min_length"}:
        try:
            found[name] = int(found[name])
        except ValueError:
            flag = f"--{name.replace('_', '-')}"
            raise typer.BadParameter(f"{found[name]!r} is no number.", param_hint=flag) from None
    if fields := values.get("field"):
        joins = "template" in found or len(fields) > 1
        found |= {"fields": fields} if joins else {"field": options.field_name(fields[0])}
    return found


def _data(inputs: list[str], shares: list[float] | None, own: list[dict[str, Any]]) -> Any:
    from jaxdata import calibration
    from jaxdata._files.hub.ids import is_hub_id

    named = any(each in calibration.registered() or is_hub_id(each) for each in inputs)
    if not shares and not ((named or any(own)) and len(inputs) > 1):
        return calibration.Data(options.one_or_paths(inputs), **own[0])
    if len(shares or ()) != len(inputs):
        raise DataError(f"Give --share once for each of the {len(inputs)} data sets.")
    parts = (calibration.Data(each, **options) for each, options in zip(inputs, own, strict=True))
    return dict(zip(parts, shares or (), strict=True))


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
                    verdict = _compared(recipe, rows.recipe, None if data else recipe.get("folder"))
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
    from jaxdata._files.find import find_file

    if find_file(path) is None:
        names = ", ".join(calibration.registered())
        raise DataError(f"{path} is no file, and no registered name. Give a saved set, or {names}.")
    return calibration.read_recipe(path)


def _compared(old: dict[str, Any], new: dict[str, Any], folder: str | None) -> str:
    if new["checksum"] == old.get("checksum"):
        return f"matches {new['checksum']}"
    cause = "tokenizer" if new["text_checksum"] == old.get("text_checksum") else "data or tokenizer"
    verdict = f"DIFFERS, {new['checksum']} and not {old.get('checksum')}; the {cause} has changed"
    changed = [
        str(was["data"])
        for was, now in zip(old["data"], new["data"], strict=True)
        if was.get("checksum", now["checksum"]) != now["checksum"]  # Older recipes have none.
    ]
    if changed:
        verdict += f". The rows of {' and '.join(changed)} differ"
    return verdict + (f". Relative paths were read from {folder}" if folder else "")


def describe_recipe(recipe: dict[str, Any]) -> str:
    count = len(recipe["selected"]) if "selected" in recipe else recipe["num_samples"]
    ways = (str(part["options"].get("strategy", recipe["strategy"])) for part in recipe["data"])
    shape = f"{count:,} x {recipe['length']:,}, by {' and '.join(dict.fromkeys(ways))}"
    rows = [("rows", shape + f", chosen from {recipe['num_samples']:,}" * ("selected" in recipe))]
    if "padding" in recipe:
        rows.append(("padding", f"{recipe['padding']:.1%}"))
    for part in recipe["data"]:
        notes = [f"{name}={value!r}" for name, value in part["options"].items()]
        notes += [f"{part['rows']:,} rows from {part['documents']:,} documents"]
        notes += [f"{part['cut']:,} cut"] * bool(part["cut"])
        if part.get("padding") and len(recipe["data"]) > 1:
            notes.append(f"{part['padding']:.1%} padding")
        notes += [f"{n:,} passed over because {why}" for why, n in part["dropped"].items()]
        rows.append(("data", f"{part['data'] or part.get('in_memory')}: {', '.join(notes)}"))
    names = "tokenizer", "tokenizer_revision", "folder", "seed", "checksum", "text_checksum"
    return table([*rows, *((name, str(recipe[name])) for name in names if name in recipe)])
