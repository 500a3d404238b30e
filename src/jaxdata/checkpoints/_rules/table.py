"""A table of rules: finding the one for a parameter, and keeping them in a file."""

import ast
import dataclasses
import functools
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from jaxdata._files.access import access_with
from jaxdata._files.decoding import read_json
from jaxdata._files.destinations import new_file
from jaxdata._files.find import find_file
from jaxdata._files.paths import PathLike, as_path
from jaxdata._util.parsing import check_version, expect, parsing, validated
from jaxdata.checkpoints._rules import patterns
from jaxdata.checkpoints._rules.expression_base import (
    EXPRESSIONS,
    Expression,
    Source,
    expressions_in,
    paths_in,
)
from jaxdata.errors import DataError, checked_globs

VERSION = 1
GivenRules: TypeAlias = Mapping[str, Source] | PathLike
"""Rules, or the file that holds them."""


class Rules(dict[str, Source]):
    """A dict of rules that also holds the `ignore` and `keep` patterns, and can be saved.

    It prints as Python code. Use `|` to add or replace rules.

    >>> Rules({"head": "fc"}, ignore=["pooler.*"]) | {"tok": "embeddings"}
    Rules({
        'head': 'fc',
        'tok': 'embeddings',
    }, ignore=['pooler.*'])

    Args:
        rules: A mapping from Flax paths to torch paths or expressions.
        ignore: Glob patterns of torch tensors that the model does not use.
        keep: Glob patterns of Flax parameters that the checkpoint does not have.
    """

    def __init__(
        self,
        rules: Mapping[str, Source] | None = None,
        *,
        ignore: Sequence[str] = (),
        keep: Sequence[str] = (),
    ) -> None:
        super().__init__(rules or {})
        self.ignore = checked_globs("ignore", ignore)
        """Glob patterns of torch tensors that the model does not use."""
        self.keep = checked_globs("keep", keep)
        """Glob patterns of Flax parameters that the checkpoint does not have."""

    def __or__(self, other: Any) -> "Rules":  # type: ignore[override]
        more = as_rules(other)
        ignore, keep = self.ignore + more.ignore, self.keep + more.keep
        return Rules({**self, **more}, ignore=ignore, keep=keep)

    def __ror__(self, other: Any) -> "Rules":  # type: ignore[override]
        return as_rules(other) | self

    def __ior__(self, other: Any) -> "Rules":  # type: ignore[override]
        both = self | other
        self.update(both)
        self.ignore, self.keep = both.ignore, both.keep
        return self

    def copy(self) -> "Rules":
        return self | {}

    def __repr__(self) -> str:
        lines = "".join(f"    {key!r}: {source!r},\n" for key, source in self.items())
        lists = "".join(f", {name}={each!r}" for name, each in self._lists().items())
        return f"Rules({{\n{lines}}}{lists})" if self else f"Rules({{}}{lists})"

    def to_json(self) -> str:
        """Returns the text of a rules file. Rules that use `apply` cannot be stored."""
        texts = {key: str(source) for key, source in self.items()}
        for key, source in self.items():
            if any(each.name == "apply" for each in expressions_in(source)):
                raise DataError(f"The rule for {key!r} uses apply, and a file holds no functions.")
        return json.dumps({"version": VERSION, "rules": texts, **self._lists()}, indent=2) + "\n"

    def save(
        self,
        path: PathLike,
        *,
        overwrite: bool = True,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        """Writes a rules file, which `load_rules`, `rules=` and `--rules` can read.

        Args:
            path: The file to write.
            overwrite: Whether to replace a file that is already there.
            storage_options: Options for fsspec, if the path is a URL.
        """
        text, access = self.to_json(), access_with(storage_options)
        with new_file(as_path(path), overwrite=overwrite, access=access) as stream:
            stream.write(text.encode())

    def _lists(self) -> dict[str, list[str]]:
        lists = {"ignore": self.ignore, "keep": self.keep}
        return {name: list(each) for name, each in lists.items() if each}


def as_rules(given: GivenRules | None) -> Rules:
    if isinstance(given, str | os.PathLike):
        return load_rules(given)
    if not isinstance(given, Mapping | None):
        raise DataError(f"rules must be a dict or a file's path, not a {type(given).__name__}.")
    for key, source in (given or {}).items():
        if not isinstance(key, str) or not isinstance(source, str | Expression):
            raise DataError(
                f"{key!r}: {source!r} is no rule. A rule maps a Flax path to a torch path, or to "
                "an expression such as concat(...). For a function, use apply(path, function)."
            )
        for path in paths_in(source) or [""]:
            patterns.check_pair(key, path)
    return given if isinstance(given, Rules) else Rules(given)


def load_rules(path: PathLike, *, storage_options: Mapping[str, Any] | None = None) -> Rules:
    """Reads a rules file. No code in it is run.

    Args:
        path: A JSON file that `Rules.save` wrote, or one that holds just the object of rules.
        storage_options: Options for fsspec, if the path is a URL.

    Returns:
        The rules, with their `ignore` and `keep` patterns.
    """
    if (file := find_file(path := as_path(path), access_with(storage_options))) is None:
        raise DataError(f"{path} does not exist. Give a rules file, or a dict of rules.")
    with parsing(path, "a rules file in JSON"):
        stored = read_json(file, dict[str, Any])
        if not isinstance(stored.get("rules"), dict):
            stored = {"rules": stored}
        check_version(path, validated(stored.pop("version", VERSION), int), VERSION)
        texts = stored.pop("rules")
        expect(stored.keys() <= {"ignore", "keep"}, f"it has the keys {sorted(stored)}")
        lists = validated(stored, dict[str, list[str] | str])
        try:
            return as_rules(
                Rules({key: _parsed(key, text) for key, text in texts.items()}, **lists)
            )
        except DataError as error:
            raise DataError(f"{path}: {error}") from error


def _parsed(key: str, text: object) -> Source:
    """Parses a rule's text. It may call only our expressions, with literal arguments."""

    def value(node: ast.expr) -> Any:
        if not isinstance(node, ast.Call):
            return ast.literal_eval(node)
        name = ast.unparse(node.func).removeprefix("checkpoints.")
        if name not in EXPRESSIONS:
            raise DataError(f"{name} is none of {', '.join(EXPRESSIONS)}.")
        options: Any = {each.arg: value(each.value) for each in node.keywords}
        return EXPRESSIONS[name](*map(value, node.args), **options)

    expect(isinstance(text, str), f"the rule for {key!r} is no string")
    if "(" not in (text := str(text).strip()):
        return text
    try:
        return value(ast.parse(text, mode="eval").body)
    except DataError as error:
        raise DataError(f"{error} Fix the rule for {key!r}.") from error
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        cause = error.msg if isinstance(error, SyntaxError) else str(error).partition(": <")[0]
        raise DataError(
            f"The rule for {key!r} cannot be read: {cause}. Write it as a Python call with its "
            "paths in quotes, such as part('qkv', 0, 3)."
        ) from error


@dataclasses.dataclass(frozen=True)
class AppliedRule:
    """A rule, with the values that its placeholders have at one place in the model."""

    key: str
    source: Source
    depth: int
    """How many names of the Flax path the key covers."""
    numbers: Mapping[str, int]
    axis: int = 0
    """The parameter's axis along which the first of `stacks` runs."""
    is_torch_path: bool = True
    """False where `source` is only the model's own path, with a field added for a stack."""

    @functools.cached_property
    def stacks(self) -> list[str]:
        """The placeholders that appear only on torch's side, and so stack layers."""
        return [
            each for each in patterns.fields(*paths_in(self.source)) if each not in self.numbers
        ]


class RuleFinder:
    """Finds the longest key for each path, and remembers which keys have matched."""

    def __init__(self, rules: Mapping[str, Source], collections: Iterable[str] = ()) -> None:
        """A key may start with one of Linen's `collections`."""
        self._rules, self._collections = rules, tuple(f"{each}." for each in collections)
        # `layers.0` goes before `layers.{i}`.
        self._keys = sorted(rules, key=lambda key: len(patterns.fields(key)))
        self._known: dict[tuple[str, ...], AppliedRule | None] = {}
        self.unmatched = dict.fromkeys(rules)

    def __call__(self, place: tuple[str, ...]) -> AppliedRule | None:
        if place not in self._known:
            above = self(place[:-1]) if place else None
            self._known[place] = next(iter(self._at(place)), above)
        return self._known[place]

    def _at(self, place: tuple[str, ...]) -> list[AppliedRule]:
        path, found = ".".join(place), []
        spellings = [path, *(f"{each}{path}".rstrip(".") for each in self._collections)]
        for key in self._keys:
            for spelling in spellings:
                if (numbers := patterns.numbers_in(spelling, key)) is not None:
                    self.unmatched.pop(key, None)
                    found.append(_applied(key, self._rules[key], len(place), numbers))
        return found


def _applied(key: str, source: Source, depth: int, numbers: Mapping[str, int]) -> AppliedRule:
    if isinstance(source, str) or source.name != "stacked":
        return AppliedRule(key, source, depth, numbers)
    axis = dict(source.options).get("axis", source.arguments[-1] if source.arguments else 0)
    return AppliedRule(key, source.sources[0], depth, numbers, axis)
