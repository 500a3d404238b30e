"""What a search for rules has found, and the warning or error that tells the user."""

import dataclasses

from jaxdata.checkpoints._comparing.report import Comparison
from jaxdata.checkpoints._rules.table import Rules
from jaxdata.errors import DataError, warn

_MOST_LINES = 20
_CLOSE = 1e-4


class UndecidedError(DataError):
    """Raised when `suggest` cannot decide, or the models differ under its best rules.

    Attributes:
        rules: The rules found so far, which you can finish by hand.
        comparison: The report of `compare` for those rules, if they are complete and there is a
            trace. Otherwise it is None.
    """

    rules: Rules
    comparison: Comparison | None = None


@dataclasses.dataclass
class Outcome:
    rules: Rules
    unproved: list[str] = dataclasses.field(default_factory=list)
    """Rules that rest on names alone."""
    open: list[str] = dataclasses.field(default_factory=list)
    """A line for each choice that is not made."""
    comparison: Comparison | None = None

    @property
    def is_close(self) -> bool:
        """Whether the models agree, or differ only slightly, as with another epsilon."""
        if (report := self.comparison) is None:
            return False
        return report.ok or (report.error is not None and report.error < _CLOSE)

    @property
    def open_lines(self) -> str:
        return "".join(f"\n  {line}" for line in self.open[:_MOST_LINES])

    def raise_if_undecided(self, path: str, has_trace: bool) -> None:
        if self.open:
            fix = "Name parameters that torch lacks in keep" if has_trace else "Give a trace"
            problem = (
                f"{path} leaves these choices open:{self.open_lines}\n"
                f"{fix}, or write these rules by hand."
            )
        elif (report := self.comparison) is not None and not self.is_close:
            problem = (
                f"Under the best rules found, the model differs from torch's, first at "
                f"{report.first}. {report.hint}\nFix the model, or the rule for that layer. This "
                "error's .comparison shows each layer."
            )
        else:
            return
        error = UndecidedError(f"{problem} Its .rules has the rules so far:\n{self.rules!r}")
        error.rules, error.comparison = self.rules, self.comparison
        raise error

    def warn_of_doubts(self) -> None:
        unproved, unused = ", ".join(self.unproved), ", ".join(self.rules.ignore)
        if self.comparison is None:
            warn(
                "With no trace, the rules are not proved. "
                + f"These rest on names alone: {unproved}. " * bool(unproved)
                + f"The model has no use for {unused}. " * bool(unused)
                + "Shapes cannot show a flatten's order, rotary pairs or a norm's 1 + w. To prove "
                "the rules, give suggest what record returns."
            )
        elif not self.comparison.ok:
            warn(f"The rules fit, but the model differs slightly. {self.comparison.hint}")
        elif unproved:
            warn(
                f"The trace cannot tell these rules from others, so they rest on names: {unproved}"
                ". That happens with untrained weights, and with parameters that no output needs."
            )
