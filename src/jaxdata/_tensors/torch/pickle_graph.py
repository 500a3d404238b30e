"""A pickle as the instructions that build each of its objects, so that one can be swapped.

Nothing is built. An object that is shared is written out where it is first needed, so whatever
else the file refers to survives, even if the object that first held it is gone.
"""

import dataclasses
import itertools
import pickle
import pickletools
import struct
from collections.abc import Iterator
from typing import Any

from jaxdata._util.parsing import Unsupported, damage_on, expect

_GETS = ("GET", "BINGET", "LONG_BINGET")
_PUTS = ("PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE")
_CHANGES = ("APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS", "BUILD")
_REMEMBER = None


@dataclasses.dataclass(eq=False)
class PickledObject:
    steps: list["PickledObject | bytes | None"]
    """Instructions, the objects that they need on the stack, and when to enter the memo."""
    instruction: str = ""
    """The one that creates it, with its `argument` and `operands`."""
    argument: Any = None
    operands: tuple["PickledObject", ...] = ()
    places: dict[Any, int] = dataclasses.field(default_factory=dict)
    """For a dict: which of the steps is the value of each key."""


_MARK = PickledObject([pickle.MARK])


def parse(data: bytes) -> PickledObject:
    """For a pickle that our unpickler has accepted."""
    stack: list[PickledObject] = []
    memo: dict[int, PickledObject] = {}
    with damage_on(ValueError):
        codes = list(pickletools.genops(data))
    for (code, argument, start), (_, _, end) in itertools.pairwise(codes):
        if code.name in ("POP", "POP_MARK", "DUP"):
            raise Unsupported("an object that is built from itself", "Save it without that object.")
        if code.name == "MARK":
            stack.append(_MARK)
        elif code.name in _GETS:
            stack.append(memo[argument])  # type: ignore[index]
        elif code.name in _PUTS:
            memo[len(memo) if argument is None else argument] = stack[-1]
            stack[-1].steps.append(_REMEMBER)
        elif code.name not in ("PROTO", "FRAME"):
            operands = _pop_operands(stack, code)
            if code.name in _CHANGES:
                _change(operands[0], code.name, operands[1:], data[start:end])
                stack.append(operands[0])
            else:
                steps = [*operands, data[start:end]]
                stack.append(PickledObject(steps, code.name, argument, operands))  # type: ignore[arg-type]
    return stack[-1]


def _pop_operands(stack: list[PickledObject], code: Any) -> tuple[PickledObject, ...]:
    first = len(stack) - len(code.stack_before)
    if pickletools.markobject in code.stack_before:
        mark = next((at for at in reversed(range(len(stack))) if stack[at] is _MARK), -1)
        first = mark - code.stack_before.index(pickletools.markobject)
    expect(first >= 0, "its pickle takes from an empty stack")
    operands, stack[first:] = tuple(stack[first:]), []
    return operands


def _change(
    target: PickledObject, name: str, operands: tuple[PickledObject, ...], instruction: bytes
) -> None:
    if name.startswith("SETITEM"):
        for at in range(operands[0] is _MARK, len(operands), 2):
            target.places[operands[at].argument] = len(target.steps) + at + 1
    target.steps += [*operands, instruction]


def walk(root: PickledObject) -> Iterator[PickledObject | bytes]:
    """The instructions that build `root`, and before those of each object, the object itself."""
    memo: dict[PickledObject, bytes] = {}
    pending = [(root, iter(root.steps))]
    while pending:
        owner, steps = pending[-1]
        for step in steps:
            if step is _REMEMBER:
                yield pickle.LONG_BINPUT + memo.setdefault(owner, struct.pack("<I", len(memo)))
            elif step in memo:
                yield pickle.LONG_BINGET + memo[step]
            else:
                yield step
                if isinstance(step, PickledObject):
                    pending.append((step, iter(step.steps)))
                    break
        else:
            pending.pop()
