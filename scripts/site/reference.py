"""The API pages, from the docstrings, and the page of commands, from their help."""

import html
import inspect
import json
import textwrap
from collections.abc import Iterator
from typing import Any

from scripts.site import interface


def pages() -> dict[str, str]:
    made = {f"api/{name.rpartition('.')[2]}.md": _module(name) for name in interface.MODULES}
    made["api/commands.md"] = _commands()
    return {page: "\n".join(lines) + "\n" for page, lines in made.items()}


def _module(module: str) -> Iterator[str]:
    yield f"# `{module}`\n"
    yield f"The [guide](../{interface.MODULES[module]}) shows these in use.\n"
    values = interface.public(module)
    for name in sorted(values, key=lambda name: (inspect.isclass(values[name]), name)):
        options = {
            "members": interface.MEMBERS.get(name, "").split() or False,
            "merge_init_into_class": name in interface.BUILT_BY_USERS,
        }
        yield f"::: {module}.{name}\n    options: {json.dumps(options)}\n"


def _commands() -> Iterator[str]:
    yield "# Commands\n\nThis is what `--help` prints for each command.\n"
    for path, command in interface.commands():
        prose, _, examples = inspect.cleandoc(command.help).partition("\b")
        yield f"## `{path}`\n\n{prose}\n"
        if examples:  # After that mark, which keeps `--help` from wrapping them, and a title.
            yield f"```sh\n{textwrap.dedent(examples.partition(':')[2]).strip()}\n```\n"
        yield "| Argument | Meaning | Default |\n|---|---|---|"
        yield from map(_parameter, command.params)
        yield ""


def _parameter(parameter: Any) -> str:
    spellings = ", ".join(f"`{each}`" for each in interface.spellings(parameter))
    meaning = html.escape(parameter.help or "", quote=False).replace("|", r"\|")
    is_shown = parameter.default is not None and parameter.default is not False
    return f"| {spellings} | {meaning} | {f'`{parameter.default}`' if is_shown else ''} |"
