"""Chooses the rule and the layout of each parameter."""

from collections.abc import Iterator

from jaxdata.checkpoints._layers.layouts import ConstantLayout
from jaxdata.checkpoints._layers.registry import stacked_axes
from jaxdata.checkpoints._matching.choices import Choices
from jaxdata.checkpoints._matching.link import Attempt, Link
from jaxdata.checkpoints._matching.offer import FlaxOffer, Offer, OpenOffer
from jaxdata.checkpoints._matching.target import Place, Target
from jaxdata.checkpoints._rules import patterns
from jaxdata.checkpoints._rules.conventions import Conventions
from jaxdata.checkpoints._rules.names import join
from jaxdata.checkpoints._rules.table import AppliedRule, RuleFinder, as_rules


class Linker:
    def __init__(self, target: Target, offer: Offer, given: Conventions, own: Conventions) -> None:
        self._target, self._offer = target, offer
        self.rules = RuleFinder(as_rules(given.rules), target.collections)
        self._own_rules = RuleFinder(as_rules(own.rules), target.collections)
        layouts = dict(given.layouts or {})
        layouts |= {glob: rule for glob, rule in (own.layouts or {}).items() if glob not in layouts}
        self.choices = Choices(target, offer, None if isinstance(offer, FlaxOffer) else layouts)
        self._stack_rules: dict[tuple[Place, str | None], AppliedRule | None] = {}

    def link(self, name: str) -> Link:
        """Uses the first rule whose tensors exist, with the first of its layouts that fits."""
        first = None
        for rule in self._rules_for(self._target.leaves[name].place):
            failed = None
            for choice in self.choices(name, rule):
                attempt = Attempt(self._target, self._offer, name, rule, choice)
                first = first or attempt
                if failed and isinstance(choice.layout, ConstantLayout):
                    continue
                if attempt.has_tensors():
                    # An open offer has every name, so a later layout would fit by chance.
                    if (link := attempt.finish()).recipe or isinstance(self._offer, OpenOffer):
                        return link
                    failed = failed or link
            if failed:
                return failed
        assert first is not None
        return first.finish()

    def _rules_for(self, place: Place) -> Iterator[AppliedRule | None]:
        """The rules to try, in order.

        The model's own rule, from `torch_conventions`, is followed by the user's rule or by none,
        because `rename` may already have produced the model's own names.
        """
        given, own = self.rules(place), self._own_rules(place)
        for rule in [own, given] if own and (not given or own.depth > given.depth) else [given]:
            for length in range(rule.depth if rule else 0, len(place)):
                rule = self._with_stack(place[:length], rule)
            yield rule

    def _with_stack(self, path: Place, rule: AppliedRule | None) -> AppliedRule | None:
        """Adds a placeholder to the rule if this module is a stack of torch's layers."""
        if (key := (path, rule.key if rule else None)) not in self._stack_rules:
            self._stack_rules[key] = rule
            source = "" if rule is None else rule.source
            if isinstance(source, str):
                source = join(source, self._target.torch_path(path, rule.depth if rule else 0))
                if self._is_stack(path, source, rule):
                    count = len(rule.stacks) if rule else 0
                    source, numbers = join(source, f"{{_{count}}}"), rule.numbers if rule else {}
                    self._stack_rules[key] = AppliedRule(
                        f"{join(*path)}#{count}",
                        source,
                        len(path),
                        numbers,
                        rule.axis if rule else 0,
                        is_torch_path=rule is not None and rule.is_torch_path,
                    )
        return self._stack_rules[key]

    def _is_stack(self, path: Place, source: str, rule: AppliedRule | None) -> bool:
        target, stacks = self._target, rule.stacks if rule else []
        if isinstance(
            self._offer, OpenOffer
        ):  # The stack is the innermost module with these leaves.
            keys = {key.partition(".")[0] for key in target.inside[path]}
            if len(keys) == 1 and (*path, *keys) in target.inside:
                return False
        elif isinstance(self._offer, FlaxOffer) or "{" in join(*path):
            return False
        else:
            numbers = dict.fromkeys(stacks, 0) | dict(rule.numbers if rule else {})
            first = join(patterns.filled(source, numbers), "0")
            if not self._offer.has_module(first, rule is not None and rule.is_torch_path):
                return False
        sizes, is_stacked = set(), False
        for name in target.inside[path].values():
            leaf = target.leaves[name]
            sizes.add(leaf.shape[len(stacks) : len(stacks) + 1])
            layer = leaf.place[:-1]
            count = stacked_axes(target.layers.get(layer), {leaf.place[-1]: leaf.shape})
            if len(sizes) > 1 or (count is not None and count <= len(stacks)):
                return False
            is_stacked |= count is not None
        return is_stacked
