"""Turns a rule for each unit into the short table that a person would write."""

import collections
import functools
import math
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from typing import TypeAlias

from jaxdata.checkpoints._matching.target import Target
from jaxdata.checkpoints._rules import names
from jaxdata.checkpoints._rules.expression_base import EXPRESSIONS, Source, paths_in
from jaxdata.checkpoints._rules.patterns import FIELD_NAMES, fields, numbers_in, opened, with_fields
from jaxdata.checkpoints._suggesting.by_names import Decision
from jaxdata.checkpoints._suggesting.families import field_text
from jaxdata.checkpoints._suggesting.options import Option, OptionFinder

Table: TypeAlias = dict[str, Source]
Column: TypeAlias = tuple[int, ...]
"""The number at one place in each of several paths."""
_LAST_NAME = re.compile(r"(.+)\.\w+")
_LONGEST_LIST = 5
_NUMBER = re.compile(r"(\{.*?\})|([0-9]+)")


def table_of(
    chosen: list[Option], target: Target, options: OptionFinder, *, hoists: bool = True
) -> Table:
    """Builds a short table. Each shortening is kept only if no parameter's recipe changes."""
    rules = {key: source for option in chosen for key, source in option.rules.items()}
    if not hoists:
        return _folded(rules)
    leaves = [name for option in chosen for name in option.unit.leaves]
    recipes = {name: link.recipe for name, link in options.links(rules, leaves).items()}
    below: dict[str, list[str]] = collections.defaultdict(list)
    for name in leaves:
        place = target.leaves[name].place
        for depth in range(len(place) + 1):
            below[".".join(place[:depth])].append(name)

    def holds(table: Table, keys: Iterable[str]) -> bool:
        affected = [name for key in keys for name in below[key]]
        return all(link.recipe == recipes[n] for n, link in options.links(table, affected).items())

    for module in sorted(below.keys() - rules.keys(), key=lambda key: -len(key)):
        rules = _hoisted(rules, module, holds)
    for key in sorted(rules, key=len):
        around = {
            k: v for k, v in rules.items() if k != key and (_is_under(k, key) or _is_under(key, k))
        }
        if holds(around, [key]):
            del rules[key]
    order = {key: leaves.index(below[key][0]) for key in rules}
    rules = dict(sorted(rules.items(), key=lambda item: (order[item[0]], len(item[0]))))
    for shorten in _folded, _listed:
        rules = shorter if holds(shorter := shorten(rules), [""]) else rules
    return rules


def _is_under(key: str, module: str) -> bool:
    return key.startswith(f"{module}.") or not module


def _hoisted(rules: Table, module: str, holds: Callable[[Table, Iterable[str]], bool]) -> Table:
    """Replaces several rules inside a module with one rule for the module, where that works."""
    inner = {key: source for key, source in rules.items() if _is_under(key, module)}
    outermost = [
        key for key in inner if not any(other != key and _is_under(key, other) for other in inner)
    ]
    parents: dict[Source, list[str]] = collections.defaultdict(list)
    for key in outermost:
        for count in 1, 2:
            parents[_with_paths(inner[key], functools.partial(_above, count))].append(key)
        if getattr(inner[key], "name", None) == "part":
            parents[_above(1, paths_in(inner[key])[0])].append(key)
    best: list[str] = []
    for parent, keys in parents.items():
        if len(keys) > max(len(best), 1):
            nested = {key: {k: v for k, v in inner.items() if _is_under(k, key)} for key in keys}
            needless = [key for key in keys if holds({module: parent} | nested[key], [key])]
            if len(needless) > max(len(best), 1):
                best, source = needless, parent
    return (
        {key: each for key, each in rules.items() if key not in best} | {module: source}
        if best
        else rules
    )


def _above(count: int, path: str) -> str:
    return ".".join(path.split(".")[:-count])


def _with_paths(source: Source, change: Callable[[str], str]) -> Source:
    if isinstance(source, str):
        return change(source)
    count = len(source.sources)
    inner = (_with_paths(each, change) for each in source.sources)
    return EXPRESSIONS[source.name](*inner, *source.arguments[count:], **dict(source.options))


def _open(path: str) -> str:
    return _NUMBER.sub(lambda found: found[1] or "{}", path)


def _numbers(*paths: str) -> tuple[int, ...]:
    return tuple(int(found[2]) for path in paths for found in _NUMBER.finditer(path) if found[2])


def _folded(rules: Table) -> Table:
    groups: dict[tuple[str, str], list[str]] = collections.defaultdict(list)
    for key, source in rules.items():
        groups[_open(key), str(_with_paths(source, _open))].append(key)
    table: Table = {}
    modules = {key[: end.start()] for key in rules for end in re.finditer(r"\.|$", key)}
    for keys in groups.values():
        for key, source, members in _with_fields(keys, rules):
            # `layers.{i}` for two of ten layers would hold, but mislead a reader.
            covered = {path for path in modules if numbers_in(path, key) is not None}
            is_apt = key not in table and 2 * len(members) > len(covered)
            table |= {key: source} if is_apt else {each: rules[each] for each in members}
    return table


def _listed(rules: Table) -> Table:
    """Siblings that come from siblings, as one rule such as `attn.{q,k}` for `sa.{query,key}`."""
    groups: dict[Hashable, list[tuple[str, Source]]] = collections.defaultdict(list)
    for key, source in rules.items():
        ends = [_LAST_NAME.fullmatch(path) for path in (key, source) if isinstance(path, str)]
        parents = tuple(each[1] for each in ends if each)
        groups[parents if len(parents) == 2 else key].append((key, source))
    table: Table = {}
    for members in groups.values():
        if 1 < len(members) <= _LONGEST_LIST:
            key, source = map(_as_list, zip(*members, strict=True))
            members = [(key, source)]
        table |= members
    return table


def _as_list(paths: tuple[str, ...]) -> str:
    names = ",".join(path.rpartition(".")[2] for path in paths)
    return f"{paths[0].rpartition('.')[0]}.{{{names}}}"


def _with_fields(keys: list[str], rules: Table) -> Iterator[tuple[str, Source, list[str]]]:
    """One rule for all these keys if torch's numbers follow from ours, and else one for a group."""
    ours = list(zip(*map(_numbers, keys), strict=True))
    varying = list(dict.fromkeys(column for column in ours if len(set(column)) > 1))
    # Any two points lie on a line, which says little if several numbers change.
    for counts in (varying, map(_counted, varying)) if len(keys) > len(varying) else ():
        if rule := _in_terms_of(counts, keys, rules):
            yield *rule, keys
            return
    parts = collections.defaultdict(list)
    for key, number in zip(keys, varying[-1], strict=True):
        parts[number].append(key)
    for each in parts.values():
        yield from _with_fields(each, rules)


def _counted(column: Column) -> Column:
    """Divides numbers by their common step, so that 1, 3 and 5 become 0, 1 and 2."""
    step = math.gcd(*(number - column[0] for number in column))
    return tuple(number // step for number in column)


def _in_terms_of(
    counts: Iterable[Column], keys: list[str], rules: Table
) -> tuple[str, Source] | None:
    source = rules[keys[0]]
    free = (name for name in FIELD_NAMES if name not in fields(*paths_in(source)))
    named = dict(zip(counts, free, strict=False))
    rows = (_numbers(key, *paths_in(rules[key])) for key in keys)
    texts = [_following(column, named) for column in zip(*rows, strict=True)]
    if None in texts:
        return None
    remaining = iter(texts)
    key = with_fields(_open(keys[0]), remaining)
    return key, _with_paths(source, lambda path: with_fields(_open(path), remaining))


def _following(column: Column, varying: Mapping[Column, str]) -> str | None:
    """The field, such as `{2*i+1}`, that gives these numbers."""
    if len(set(column)) == 1:
        return str(column[0])
    for ours, name in sorted(varying.items(), key=lambda item: item[0] != column):
        other = next(at for at, number in enumerate(ours) if number != ours[0])
        factor = (column[other] - column[0]) // (ours[other] - ours[0])
        offset = column[0] - factor * ours[0]
        if factor > 0 and column == tuple(factor * number + offset for number in ours):
            return field_text(name, factor, offset)
    return None


def globs_for(unused: Collection[str], used: Collection[str]) -> list[str]:
    """Few globs that match the unused tensors, and no used one."""
    taken = {name[: dot.start()] for name in used for dot in re.finditer(r"\.", name)}
    found: list[str] = []
    for name in unused:
        if not names.matches(name, found):
            parents = (name[: dot.start()] for dot in re.finditer(r"\.", name))
            glob = next((f"{parent}.*" for parent in parents if parent not in taken), name)
            wider = opened(glob)[0].replace("{}", "*")
            found.append(glob if any(names.matches(each, [wider]) for each in used) else wider)
    return found


def open_choices(decision: Decision) -> list[str]:
    """A line for each kind of layer that is not decided."""
    lines: dict[str, str] = {}
    for unit, options in decision.open.items():
        sources = ", ".join(repr(each.form.source) for each in options[:4])
        said = (
            f"is one of {sources}"
            if options
            else f"of shape {unit.shape} fits no tensor that is left"
        )
        lines.setdefault(re.sub(r"[0-9]+(?=\.)", "", unit.key), f"{unit.key!r} {said}")
    return list(lines.values())
