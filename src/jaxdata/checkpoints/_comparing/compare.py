"""`compare`."""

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
    """Runs a model layer by layer against torch's trace, and names the first that differs.

    Each layer is judged on torch's own input, at the highest matmul precision. For the first
    that differs, the usual causes are tried, and the one that explains it is the report's hint.

    Args:
        trace: What `record` returned, or the file that it was saved to.
        model: An NNX or Equinox model. For Linen, `(module, variables)`, a bound module, or the
            module with `variables`.
        inputs: The model's own. By default they are the trace's, with channels last if they do
            not fit otherwise.
        rules, rename, layouts: As for `restore`. They pair the layers.
        variables: Linen's.
        tolerance: The largest error of a layer, if it is to be more than its dtype's rounding.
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
