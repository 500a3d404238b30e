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
NumSamples = Annotated[int, typer.Option(help="The number of rows.")]
Length = Annotated[int, typer.Option(help="The number of tokens in each row.")]
Seed = Annotated[int, typer.Option(help="The seed of the random sample.")]
InOrder = Annotated[
    bool,
    typer.Option("--in-order", help="Take documents in the data's order, instead of sampling."),
]
Strategy = Annotated[
    str, typer.Option(help="How documents become rows: concat, windows or documents.")
]


def _each(help: str, metavar: str = "TEXT") -> Any:
    """An option that one data set of a mixture may have to itself."""
    return typer.Option(help=help, metavar=f"[DATA=]{metavar}")


@app.command("list")
def list_names(as_json: options.Json = False) -> None:
    """List the data sets that have a short name, which build and check accept.

    \b
    Examples:
      jaxdata calibration list
    """
    from jaxdata import calibration

    entries = calibration.registered()
    rows = [(name, e.title, str(e.data.data), e.url or "") for name, e in entries.items()]
    header = "name", "title", "data", "url"
    listing = [dict(zip(header, row, strict=True)) for row in rows]
    print(json.dumps(listing, indent=2) if as_json else table([header, *rows]))


@app.command()
def build(
    data: Annotated[
        list[str],
        typer.Argument(
            help="The input: files of text, a folder or a quoted glob of them, a hub data set as "
            "owner/name, or a name from 'calibration list'."
        ),
    ],
    output: Annotated[str, typer.Argument(help="The .safetensors, .pt or .npz file to write.")],
    tokenizer: options.Tokenizer,
    num_samples: NumSamples = 128,
    length: Length = 4096,
    seed: Seed = 0,
    in_order: InOrder = False,
    strategy: Annotated[
        list[str] | None,
        _each("How documents become rows: concat (the default), windows or documents."),
    ] = None,
    share: Annotated[
        list[float] | None,
        typer.Option(
            help="A data set's share of the rows in a mixture. Give it once for each input, in "
            "the same order."
        ),
    ] = None,
    field: Annotated[
        list[str] | None,
        _each(
            "The field that holds the text or the messages, or a template such as "
            "'{input}\\n{output}'. If it is repeated, the texts are joined. The default is "
            "text, messages or conversations."
        ),
    ] = None,
    template: Annotated[
        list[str] | None,
        _each(
            "Build each text from a record's fields. This is the same as giving that "
            "template to --field."
        ),
    ] = None,
    document: Annotated[
        list[str] | None,
        _each(
            "What one document of plain text is: line, paragraph or file. By default it is "
            "a line of a .txt file, and a whole file of source code or Markdown."
        ),
    ] = None,
    separator: Annotated[
        list[str] | None, _each("The text that is added to each document. The default is \\n.")
    ] = None,
    bos: Annotated[
        str,
        typer.Option(
            help="Where the BOS token goes. With document, each document gets the tokenizer's "
            "usual special tokens. With row, each row starts with BOS instead."
        ),
    ] = "document",
    min_length: Annotated[
        list[str] | None, _each("Skip documents with fewer tokens than this.", "N")
    ] = None,
    limit: Annotated[
        list[str] | None, _each("Draw at most this many documents from each data set.", "N")
    ] = None,
    pad_id: Annotated[
        int | None,
        typer.Option(
            help="The id with which rows are padded. The default is the tokenizer's padding id, "
            "or else its end-of-text id."
        ),
    ] = None,
    chat_template: options.ChatTemplate = None,
    parse_special_tokens: Annotated[
        bool | None,
        typer.Option(
            help="Whether special tokens that the data spells out become their ids, or stay "
            "ordinary text. By default the tokenizer's own setting decides."
        ),
    ] = None,
    tokenizer_revision: Annotated[
        str | None, typer.Option(help="The branch, tag or commit of a tokenizer on the hub.")
    ] = None,
    config: Annotated[
        list[str] | None, _each("The configuration (subset) of a data set on the hub.")
    ] = None,
    split: Annotated[
        list[str] | None,
        _each("The split of a hub data set or of a saved DatasetDict. The default is train."),
    ] = None,
    revision: Annotated[
        list[str] | None, _each("The branch, tag or commit of a data set on the hub.")
    ] = None,
    encoding: Annotated[
        list[str] | None, _each("The encoding of text files. The default is UTF-8.")
    ] = None,
    quoting: options.Quoting = None,
    texts: Annotated[
        bool,
        typer.Option(
            "--texts",
            help="Also save the sampled documents, including the parts that are in no row.",
        ),
    ] = False,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Draw rows of tokens for a quantizer, and save them with the recipe that reproduces them.

    --strategy says how documents become rows. concat joins random documents and cuts the result
    into rows. windows takes random stretches of the text, which suits a few long files. documents
    gives each document a row of its own, which is truncated or padded.

    To mix data sets, give several inputs and a --share for each. An option that starts with DATA=
    applies to only that input. Name the input as you typed it, or by its number, counting from 1.

    \b
    Examples:
      jaxdata calibration build wikitext set.safetensors --tokenizer ./model
      jaxdata calibration build c4 chats.jsonl set.pt --tokenizer ./model \\
          --share 3 --share 1 --strategy chats.jsonl=documents --length 512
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
    """Sorts the options into those for all data sets, followed by those for each one."""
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
                f"{flag} is given several times, and the last applies to all data sets. To give "
                f"each its own, write {flag} {inputs[0]}={plain[0]}."
            )
    return found


def _owners(value: str, inputs: list[str]) -> tuple[list[int], str]:
    """Splits off a value's `DATA=`. Returns the inputs that it names, or [0], and the rest."""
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
    """Makes arguments for `build` or `Data`. Fields are joined; otherwise the last value wins."""
    found: dict[str, Any] = {name: each[-1] for name, each in values.items() if name != "field"}
    for name in found.keys() & {"template", "separator"}:
        found[name] = options.unescaped(found[name])
    for name in found.keys() & {"limit", "min_length"}:
        try:
            found[name] = int(found[name])
        except ValueError:
            flag = f"--{name.replace('_', '-')}"
            raise typer.BadParameter(f"{found[name]!r} is not a number.", param_hint=flag) from None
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
        typer.Argument(
            help="Saved sets, recipes in JSON, or names from 'calibration list'. The default is "
            "all the names."
        ),
    ] = None,
    tokenizer: Annotated[
        str | None,
        typer.Option(help="The tokenizer to use instead of a recipe's own. Names always need one."),
    ] = None,
    data: Annotated[
        list[str] | None,
        typer.Option(
            help="Where a recipe's data is now, if it has moved. For a mixture, give it once for "
            "each data set."
        ),
    ] = None,
    num_samples: NumSamples = 128,
    length: Length = 4096,
    seed: Seed = 0,
    in_order: InOrder = False,
    strategy: Strategy = "concat",
) -> None:
    """Check that saved sets can be reproduced, by building them again from their recipes.

    The exit status is 1 if any set differs or cannot be built.

    Given names such as wikitext instead, it builds those data sets and prints their checksums.
    --num-samples, --length, --seed, --in-order and --strategy apply only to names, since a recipe
    has its own.

    \b
    Examples:
      jaxdata calibration check set.safetensors
      jaxdata calibration check set.safetensors --data moved/texts.jsonl
      jaxdata calibration check wikitext c4 --tokenizer ./model
    """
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
    """Reads `--data`. Several values are the parts of a mixture, or the paths of one data set."""
    is_mixture = isinstance(parts := recipe.get("data"), list) and len(parts) > 1
    return (data if is_mixture else options.one_or_paths(data)) if data else None


def _recipe(path: str) -> dict[str, Any]:
    from jaxdata import calibration
    from jaxdata._files.find import find_file

    if find_file(path) is None:
        names = ", ".join(calibration.registered())
        raise DataError(f"{path} is not a file or a registered name. Give a saved set, or {names}.")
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
