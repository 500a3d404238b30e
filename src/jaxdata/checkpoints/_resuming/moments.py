"""Makes each parameter's moments by applying its recipe to the moments of torch's tensors."""

import dataclasses
import glob
from collections.abc import Collection, Mapping

from jaxdata.checkpoints._matching.coverage import uneven_uses
from jaxdata.checkpoints._matching.match import Match
from jaxdata.checkpoints._matching.offer import FlaxOffer
from jaxdata.checkpoints._matching.target import Target
from jaxdata.checkpoints._resuming import naming
from jaxdata.checkpoints._resuming.saved_run import SavedTraining
from jaxdata.checkpoints._resuming.torch_optimizer import TorchOptimizer
from jaxdata.checkpoints._rules import recipes
from jaxdata.checkpoints._rules.conventions import Conventions
from jaxdata.checkpoints._rules.recipes import Affine, Constant, Load, Recipe
from jaxdata.checkpoints._suggesting.advice import match
from jaxdata.checkpoints._weights import Weights
from jaxdata.errors import DataError, warn

_ONLY_MOVE = (
    *(recipes.Take, recipes.Join, recipes.Permute, recipes.Reshape),
    *(recipes.Flip, recipes.Resize, recipes.Share),
)


def moment_recipes(
    run: SavedTraining,
    torch: TorchOptimizer,
    names: naming.Names | None,
    weights: Weights | None,
    target: Target,
    given: Conventions,
    trained: Collection[str],
) -> tuple[dict[str, Recipe], naming.Named]:
    """Recipes for the `trained` parameters that torch has stepped, and what those recipes load."""
    stated = naming.stated_names(torch, names)
    if weights is None:
        weights, matched = _match_moments(torch, stated, target, given, trained)
    elif weights.adapter:
        raise DataError(
            f"{weights.path} has a PEFT adapter, whose moments jaxdata cannot restore. Restore "
            "only the weights, and start a new optimizer."
        )
    else:
        matched = match(weights, target, given)
    if isinstance(matched.offer, FlaxOffer):
        raise DataError(
            f"{weights.path} has Flax's layouts, and the moments have torch's. As weights, give "
            "the checkpoint that torch saved."
        )
    ties = naming.ties_in(weights)
    if stated is None:
        stepped = naming.by_order(torch, weights, ties, run.is_trainer)
    else:
        stepped = naming.by_names(torch, stated, weights, ties, given.ignore)
    carrier = _Carrier(run.path, matched, stepped, ties)
    made = carrier.recipes(trained)
    carrier.warn_of_differences(trained)
    return made, {name: stepped[name] for recipe in made.values() for name in recipe.names}


def _match_moments(
    torch: TorchOptimizer,
    names: list[str] | None,
    target: Target,
    given: Conventions,
    trained: Collection[str],
) -> tuple[Weights, Match]:
    """With no weights at hand, the moments stand in for them, as they have the same shapes."""
    lack = f"{torch.path} holds an optimizer and no weights. Give their checkpoint as weights."
    if names is None:
        raise DataError(lack)
    pairs = zip(names, torch.parameters, strict=True)
    tensors = {name: moment for name, each in pairs for moment in each.moments.values()}
    weights = Weights(tensors, torch.path, "torch")
    others = [glob.escape(name) for name in target.leaves if name not in trained]
    try:
        return weights, match(
            weights, target, dataclasses.replace(given, keep=[*given.keep, *others])
        )
    except DataError as error:
        raise DataError(f"{lack} Its moments alone do not fit the model:\n{error}") from error


def _is_new(recipe: Recipe) -> bool:
    """Whether torch has no such parameter, although training it would change the outputs."""
    constants = (each for each in recipe.steps() if isinstance(each, Constant))
    return not recipe.names and any(each.matters for each in constants)


@dataclasses.dataclass(frozen=True)
class _Carrier:
    """Turns the recipes of weights into recipes of moments, and refuses those that cannot be."""

    path: str
    matched: Match
    stepped: naming.Named
    ties: Mapping[str, str]

    def recipes(self, trained: Collection[str]) -> dict[str, Recipe]:
        made = {
            name: self._carried(name, recipe)
            for name, recipe in self.matched.recipes.items()
            if name in trained and any(map(self._was_stepped, recipe.names))
        }
        for fault in uneven_uses(made, sharing=()):
            if " is used by both " in fault:
                name = fault.rpartition(" and ")[2]
                raise self._refusal(name, f"{fault}, whose gradients torch adds and Flax does not")
        return made

    def warn_of_differences(self, trained: Collection[str]) -> None:
        frozen, untrained, decayed = [], [], []
        for name, recipe in self.matched.recipes.items():
            if name not in trained:
                untrained += [name] * any(map(self._was_stepped, recipe.names))
            elif _is_new(recipe) or not all(map(self._was_stepped, recipe.names)):
                frozen.append(name)
            elif any(isinstance(step, Affine) and step.offset for step in recipe.steps()):
                groups = (self.stepped[self.ties[each]].settings for each in recipe.names)
                decayed += [name] * any(group.get("weight_decay") for group in groups)
        if frozen:
            warn(
                f"{self.path} has no moments for {len(frozen):,} parameters or parts of them, such "
                f"as {frozen[0]}: torch lacks them, froze them, or never stepped them. Theirs "
                "start at zero. To freeze them here too, leave them out of the optimizer. To train "
                "them from zero moments, name them in restore_optimizer's keep."
            )
        if untrained:
            warn(
                f"{self.path} has moments for {len(untrained):,} parameters that have none in the "
                f"optimizer, such as {untrained[0]}. Let the optimizer train them as torch did. Or "
                "to drop their moments, name them in restore_optimizer's keep."
            )
        if decayed:
            warn(
                f"{self.path}: torch decays {decayed[0]} before its shift, and Optax would decay "
                "it after the shift, which pulls it towards another value. To match torch, drop "
                "shifted from the rule and add the number in the model's code."
            )

    def _was_stepped(self, tensor: str) -> bool:
        derived = self.matched.offer.derived.get(tensor)
        stored = derived.stored if derived else [tensor]
        return any(self.ties.get(each) in self.stepped for each in stored)

    def _carried(self, name: str, recipe: Recipe) -> Recipe:
        if not any(map(self._was_stepped, recipe.names)):
            return Constant((), recipe.shape)
        if isinstance(recipe, Load):
            if derived := self.matched.offer.derived.get(recipe.name):
                stored = " and ".join(derived.stored)
                raise self._refusal(name, f"torch trains {stored} ({derived.how})")
            return dataclasses.replace(recipe, name=self.ties[recipe.name])
        inputs = tuple(self._carried(name, each) for each in recipe.inputs)
        if isinstance(recipe, Affine) and len(inputs) == 1 and recipe.factor == 1:
            return inputs[0]  # A shift changes no gradient.
        if not isinstance(recipe, _ONLY_MOVE):
            step = recipe.describe() or "expect zeros"
            raise self._refusal(name, f"the step '{step}' does more than move values")
        return dataclasses.replace(recipe, inputs=inputs)

    def _refusal(self, name: str, cause: str) -> DataError:
        link = self.matched.links[name]
        is_expression = link.rule is not None and not isinstance(link.rule.source, str)
        source = link.rule.source if link.rule and is_expression else " and ".join(link.found[:2])
        return DataError(
            f"{self.path}: {name}, which is made of {source}, cannot take torch's moments: "
            f"{cause}, so the next steps would differ. Give the Flax model torch's own "
            "parameters. Or accept the difference and name it in restore_optimizer's keep, which "
            "drops its moments."
        )
