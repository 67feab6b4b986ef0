"""The classes that a `.fqe` file can hold, by their stored class and field names."""

from __future__ import annotations

import dataclasses
import functools
import pkgutil
from typing import Any, NamedTuple


class Schema(NamedTuple):
    """The mapping from a stored class to a Python class."""

    path: str  # "module:attribute", resolved on first use
    attributes: dict[str, str]  # Python attribute names by stored field name, in stored order

    def resolve_class(self) -> Any:
        """Import and return the Python class."""
        return pkgutil.resolve_name(self.path)


def define_schema(path: str, stored_fields: str = "", /, **renamed: str) -> Schema:
    """Build a `Schema`.

    Args:
        path: Import path of the Python class, as "module:attribute".
        stored_fields: Stored field names, separated by spaces.
        **renamed: Python attribute name for each stored field name that differs from it.
    """
    return Schema(path, {name: name for name in stored_fields.split()} | renamed)


# The keys and the strings of field names are the file format: never change them.
# - After moving or renaming a class, edit its path.
# - After renaming a field, add `stored_name="new_attribute"` to the class's entry.
# - After adding a field, append its name. It needs a default, so that older files load.
SCHEMAS = {
    "Episodes": define_schema(
        "jaxfqe:Episodes",
        "observation action reward next_observation terminated propensity episode start length "
        "from_start status labels",
    ),
    "Labels": define_schema("jaxfqe.labels:Labels", "episodes states actions rows notes"),
    # Results
    "Bootstrap": define_schema(
        "jaxfqe:Bootstrap",
        "estimate replicates influence diagnostics status num_episodes draws labels checks "
        "selection lower_tail_scale upper_tail_scale",
    ),
    "Comparison": define_schema("jaxfqe:Comparison", "results logged names labels minimize"),
    "Diagnostics": define_schema(
        "jaxfqe.models:Diagnostics",
        "unseen_share thin_share unseen_probability supported_value effective_sample_size "
        "bellman_residual value_spread growth lowest_return highest_return converged "
        "num_events model_error",
    ),
    "Draws": define_schema(
        "jaxfqe.inference.resampling:ResamplingState",
        "key count cluster kind",
        count="num_units",
        kind="distribution",
    ),
    "Fit": define_schema(
        "jaxfqe:Fit", "value q influence diagnostics status labels checks selection"
    ),
    "ModelCheck": define_schema("jaxfqe.models:ModelCheck", "bias z_score failed"),
    "Selection": define_schema("jaxfqe.models:Selection", "description reasons model_error"),
    "Sweep": define_schema("jaxfqe:Sweep", "cells intervals"),
    "SweepCell": define_schema(
        "jaxfqe.sweeps.grid:Cell", "problem logger target horizon num_episodes model resampling"
    ),
    "SweepCellResult": define_schema(
        "jaxfqe.sweeps.result:CellResult", "truth truth_se seconds outcomes"
    ),
    # Fitted Q-functions
    "TabularQ": define_schema(
        "jaxfqe.models.tabular.q:TabularQ",
        "state pair_node pair_action logged default shape",
        pair_node="pair_state",
        logged="pair_q",
        default="default_q",
    ),
    "LinearQ": define_schema(
        "jaxfqe.models.linear:LinearQ", "features basis coefficients action_rank"
    ),
    "LinearBasis": define_schema(
        "jaxfqe._linalg.whitening:WhiteningTransform",
        "centre unit transform kept intercept",
        centre="center",
        unit="inverse_scale",
        kept="rank_mask",
    ),
    "StepwiseQ": define_schema("jaxfqe.models.linear:PerStepQ", "encoding fits action_rank"),
    "StepFit": define_schema(
        "jaxfqe.models.linear:StepFit", "basis level coefficients", level="intercept"
    ),
    "StepFeatures": define_schema(
        "jaxfqe.models.linear:FeatureEncoding", "features basis size num_actions"
    ),
    "SieveColumns": define_schema("jaxfqe.models.linear:SieveEncoding", "num_actions"),
    "HistoryQ": define_schema("jaxfqe.models.with_history:HistoryQ", "q codec action_rank"),
    "HistoryColumns": define_schema(
        "jaxfqe.models.with_history:ColumnCodec", "encoding num_columns"
    ),
    "HistoryTable": define_schema("jaxfqe.models.with_history:TableCodec", "num_states"),
    "HistoryEncoding": define_schema(
        "jaxfqe.models.history:HistoryEncoding", "num_lags num_states num_actions use_position"
    ),
    "HistoryFeatures": define_schema(
        "jaxfqe.models.with_history:HistoryFeatureMap", "features num_actions"
    ),
    "SelectedFeatures": define_schema(
        "jaxfqe.models.auto.terms:SelectedFeatures",
        "scaling shape weights offset action reads_action",
    ),
    "InputScaling": define_schema(
        "jaxfqe.models.auto.terms:InputScaling", "center inverse_scale low high hidden_weights"
    ),
    # Built-in features, fitted to a dataset
    "PerAction": define_schema(
        "jaxfqe.features.blocks:PerAction", "basis status num_actions ridge"
    ),
    "Joint": define_schema("jaxfqe.features.blocks:Joint", "basis ridge"),
    "Scaling": define_schema("jaxfqe.features.inputs:Scaling", "origin unit", unit="scale"),
    "Bumps": define_schema(
        "jaxfqe.features.kernels:NormalizedGaussianBasis", "scaling centers width"
    ),
    "Waves": define_schema("jaxfqe.features.kernels:FourierBasis", "scaling frequency phase"),
    "Cells": define_schema("jaxfqe.features.indicators:OneHotBasis", "sizes"),
    "Tiles": define_schema("jaxfqe.features.indicators:TileBasis", "scaling shifts num_tiles"),
    "Monomials": define_schema("jaxfqe.features.polynomial:MonomialBasis", "scaling factors"),
    "SplineBasis": define_schema(
        "jaxfqe.features.splines:SplineBasis", "knots degree room tensor", room="padded_size"
    ),
}


@functools.cache
def get_stored_names() -> dict[type, str]:
    """Return the stored name of each class in `SCHEMAS`."""
    return {schema.resolve_class(): name for name, schema in SCHEMAS.items()}


def get_field_names(cls: Any) -> tuple[str, ...]:
    """Return the Python field names of a dataclass or named tuple, except transient ones."""
    if dataclasses.is_dataclass(cls):
        return tuple(
            field.name for field in dataclasses.fields(cls) if "transient" not in field.metadata
        )
    return cls._fields
