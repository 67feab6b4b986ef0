"""Validation of the results to plot, which must be concrete and unbatched."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

import numpy as np

from jaxfqe._core.arrays import namespace
from jaxfqe._core.validation import explain_status
from jaxfqe.inference import Bootstrap, Comparison, Fit


def require_single_result[Result: Bootstrap | Fit](result: object, *types: type[Result]) -> Result:
    """Return `result`, or raise `ValueError` unless it is one concrete instance of `types`."""
    if not isinstance(result, types):
        source = "`bootstrap` or `evaluate`" if Fit in types else "`bootstrap`"
        remedy = "`comparison[name]`" if isinstance(result, Comparison) else f"a result of {source}"
        raise ValueError(f"this function cannot plot a {type(result).__name__}. Pass {remedy}.")
    if namespace(result) is not np:
        raise ValueError("the result is traced. Return it from `jit`, and plot it outside.")
    if shape := np.shape(result.status):
        raise ValueError(
            f"the result is a batch of shape {shape}. Select one with "
            "`jax.tree.map(lambda leaf: leaf[index], result)`."
        )
    return result


def require_success(result: Bootstrap | Fit, *types: type[Bootstrap | Fit]) -> None:
    """Raise `ValueError` unless `result` passes `require_single_result` and has an estimate."""
    if reasons := explain_status(require_single_result(result, *types).status):
        raise ValueError(" ".join(["there is nothing to plot, because the fit failed.", *reasons]))


def get_named_results[Result: Bootstrap | Fit](
    results: object, *types: type[Result]
) -> dict[Hashable, Result]:
    """Return the validated results of a comparison or a mapping. A single one is named "Policy"."""
    if isinstance(results, Comparison):
        results = dict(zip(results.names, results.results, strict=True))
    if not isinstance(results, Mapping):
        results = {"Policy": results}
    if not results:
        raise ValueError("there are no results to plot. Pass at least one.")
    return {name: require_single_result(result, *types) for name, result in results.items()}
