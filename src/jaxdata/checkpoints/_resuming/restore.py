"""`restore_optimizer`, which fills an Optax state from that of a torch optimizer."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from jaxdata._files.paths import PathLike
from jaxdata.checkpoints._layers.layouts import LayerRule
from jaxdata.checkpoints._resuming.naming import Named, Names
from jaxdata.checkpoints._resuming.saved_run import open_run
from jaxdata.checkpoints._resuming.steps import adam_step, schedule_step
from jaxdata.checkpoints._resuming.torch_optimizer import ADAM, PLAIN, chosen_optimizer
from jaxdata.checkpoints._rules.conventions import Conventions
from jaxdata.checkpoints._rules.names import Rename
from jaxdata.checkpoints._rules.recipes import Recipe
from jaxdata.checkpoints._rules.table import GivenRules
from jaxdata.checkpoints._weights import WeightsLike, weights_of
from jaxdata.errors import whole_number

if TYPE_CHECKING:
    import jax


def restore_optimizer(
    path: PathLike,
    optimizer: Any,
    model: Any,
    *,
    rules: GivenRules | None = None,
    names: Names | None = None,
    step: int | None = None,
    weights: WeightsLike | None = None,
    optimizer_key: str | None = None,
    rename: Rename | None = None,
    layouts: Mapping[str, str | LayerRule] | None = None,
    ignore: Sequence[str] = (),
    keep: Sequence[str] = (),
    mesh: "jax.sharding.Mesh | None" = None,
    key: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Any:
    """Loads the moments and the step of torch's Adam, AdamW or SGD into Optax.

    Each moment is rearranged by the same rule as its weight. Moments get the dtypes of the
    optimizer's state, and its shardings or else the model's. Each host reads only the slices that
    its devices hold. You get a warning if the optimizer's settings differ from torch's.

    Args:
        path: A torch or Lightning file, a Trainer's checkpoint folder, or a
            `torch.distributed.checkpoint` folder.
        optimizer: An `nnx.Optimizer` or an Optax state, real or abstract, or an Optax
            transformation.
        model: The model, in any form that `restore` takes as `like`.
        rules: The same rules as for restoring the weights.
        names: torch's names for the optimizer's parameters, in the optimizer's order. Give one
            list, or a list for each group. You need it if the file has no names and the shapes
            leave any doubt.
        step: The count from which schedules continue. The default is the checkpoint's.
        weights: The model's torch checkpoint or state dict, if it was not saved with the optimizer.
        optimizer_key: Which optimizer to load if there are several, such as `"optimizer_states.1"`.
        rename: Changes torch's module paths before the rules apply, as for `restore`.
        layouts: Overrides the layout of the layers that match a glob pattern, as for `restore`.
        ignore: Glob patterns of torch tensors to leave out.
        keep: Glob patterns of parameters or modules whose moments start at zero, such as a new
            head.
        mesh: The mesh for parameters that have only a sharding annotation, as for `restore`.
        key: The part of the checkpoint that holds the weights, as for `read`.
        storage_options: Options for fsspec, if a path is a URL.

    Returns:
        A new `nnx.Optimizer` if `optimizer` is one, and otherwise a new Optax state.
    """
    from jaxdata.checkpoints._matching.models import target_of
    from jaxdata.checkpoints._resuming import settings
    from jaxdata.checkpoints._resuming.moments import moment_recipes
    from jaxdata.checkpoints._resuming.optax_state import OptaxState

    step = None if step is None else whole_number("step", step, 0)
    run = open_run(path, storage_options)
    torch = chosen_optimizer(run, optimizer_key)
    target = target_of(model)
    state = OptaxState(optimizer, target)
    recipes: dict[str, Recipe] = {}
    stepped: Named = {}
    if torch.kind != PLAIN and (trained := state.trained):
        source = run.path if weights is None and run.has_weights else weights
        found = None
        if source is not None:
            found = weights_of(source, key=key, adapter=None, storage_options=storage_options)
        given = Conventions(rename, layouts, ignore, rules, keep)
        recipes, stepped = moment_recipes(run, torch, names, found, target, given, trained)
    settings.refuse_other_kinds(torch, state, recipes)
    counted = adam_step(run, stepped) if torch.kind == ADAM else None
    if step is None:
        step = schedule_step(run, counted, bool(state.schedules), state.has_step)
        settings.warn_of_other_rate(torch, state, step, may_lag=not run.schedulers)
    settings.warn_of_other_settings(run, torch, state)
    return state.build(state.read(recipes, stepped, mesh), recipes, counted or 0, step)
