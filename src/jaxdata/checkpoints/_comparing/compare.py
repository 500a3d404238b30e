"""The public `compare` function."""

from collections.abc import Mapping
from typing import Any

from jaxdata._files.paths import PathLike
from jaxdata.checkpoints._comparing.report import Comparison
from jaxdata.checkpoints._layers.layouts import LayerRule
from jaxdata.checkpoints._rules.conventions import Conventions
from jaxdata.checkpoints._rules.names import Rename
from jaxdata.checkpoints._rules.table import GivenRules
from jaxdata.checkpoints._tracing.trace import Trace, load_trace
from jaxdata.checkpoints._weights import weights_of
from jaxdata.errors import DataError


def compare(
    trace: Trace | PathLike,
    model: Any,
    *inputs: Any,
    rules: GivenRules | None = None,
    rename: Rename | None = None,
    layouts: Mapping[str, str | LayerRule] | None = None,
    variables: Any = None,
    tolerance: float | None = None,
) -> Comparison:
    """Checks a JAX model against a torch trace, layer by layer.

    Each layer is run on the input that torch's module had, at the highest matmul precision. For the
    first layer that differs, common causes are tried, and one that explains the difference becomes
    the report's hint.

    Args:
        trace: A `Trace` from `record`, or the file that it was saved to.
        model: An NNX or Equinox model. For Linen, give `(module, variables)`, a bound module, or
            the module together with `variables`.
        *inputs: The inputs to call the model with. The default is the trace's inputs, with their
            channels moved last if the model needs that.
        rules: The rules with which the model was restored. They say which layer corresponds to
            which torch module.
        rename: Changes torch's module paths before the rules apply, as for `restore`.
        layouts: Overrides the layout of the layers that match a glob pattern, as for `restore`.
        variables: The variables of a Linen module.
        tolerance: The largest relative error that a layer may have. The default allows for rounding
            in the model's dtype.

    Returns:
        A report that prints as a table, and is true if the models agree.
    """
    from jaxdata.checkpoints._comparing.running import compare_program
    from jaxdata.checkpoints._matching.match import try_to_match
    from jaxdata.checkpoints._matching.models import arrays_of
    from jaxdata.checkpoints._tracing.calling import traced_model, without_variables

    trace = trace if isinstance(trace, Trace) else load_trace(trace)
    model, variables = without_variables(model, variables)
    target, program = traced_model(model, trace, inputs, variables=variables)
    matched = try_to_match(weights_of(trace), target, Conventions(rename, layouts, (), rules))
    # A new head or a constant needs no rule, but with most layers unpaired a report says little.
    if matched.mismatch.unmatched_rules or 2 * len(matched.recipes) < len(matched.links):
        raise DataError(matched.mismatch.report(trace.path))
    arrays = arrays_of(target, variables)
    return compare_program(program, trace, target, matched, arrays, tolerance)
