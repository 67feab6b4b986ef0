"""Stable names under which jaxfqe's own classes, functions and modules are fingerprinted."""

from __future__ import annotations

import functools
import pkgutil

from jaxfqe.io.schema import SCHEMAS, Schema, define_schema

_MDP_FIELDS = "probability next_state reward terminated initial reward_noise"

# The keys and the order of the fields are part of the checkpoint format: never change them.
# - After moving or renaming a class, function or module, edit its path.
# - After renaming a field, add `stored_name="new_attribute"` to the class's entry.
# - After adding a field, change nothing here. It needs a default, and is hashed by name wherever
#   its value is not that default, so existing checkpoints stay valid.
CLASS_SCHEMAS = {
    # Environments
    "FiniteMDP": define_schema("jaxfqe.envs:FiniteMDP", _MDP_FIELDS),
    "Gridworld": define_schema("jaxfqe.envs:Gridworld", f"{_MDP_FIELDS} layout"),
    "LinearQuadratic": define_schema(
        "jaxfqe.envs:LinearQuadratic", "dynamics control state_cost action_cost noise initial_scale"
    ),
    "MountainCar": define_schema("jaxfqe.envs:MountainCar", "force gravity max_speed noise"),
    "SplineMDP": define_schema("jaxfqe.envs:SplineMDP", "coefficients"),
    # Policies
    "ActionTable": define_schema("jaxfqe.policies:ActionTable", "actions"),
    "Columns": define_schema(
        "jaxfqe.policies.columns:Columns",
        "before after by_state no_after no_table",
        before="distribution",
        after="next_distribution",
        no_after="next_error",
        no_table="table_error",
    ),
    "Deterministic": define_schema("jaxfqe.policies:Deterministic", "function"),
    "Function": define_schema("jaxfqe.policies:Function", "function"),
    "Host": define_schema("jaxfqe.policies:Host", "function returns batch_size"),
    "Sampler": define_schema("jaxfqe.policies:Sampler", "function key num_samples"),
    "Table": define_schema("jaxfqe.policies:Table", "probabilities"),
    "TimeVarying": define_schema("jaxfqe.policies:TimeVarying", "rule horizon"),
    "_SplinePolicy": define_schema("jaxfqe.envs.spline:_SplinePolicy", "env name"),
    # Models
    "Auto": define_schema("jaxfqe:Auto"),
    "WithHistory": define_schema(
        "jaxfqe:WithHistory", "model num_lags use_position num_states num_actions"
    ),
    "Bounds": define_schema("jaxfqe:Bounds", "successors states transitions"),
    "DoublyRobust": define_schema("jaxfqe:DoublyRobust", "model weighted num_folds"),
    "ImportanceSampling": define_schema("jaxfqe:ImportanceSampling", "weighted per_decision"),
    "Linear": define_schema("jaxfqe:Linear", "features ridge method per_step"),
    "LoggedReturn": define_schema("jaxfqe:LoggedReturn"),
    "Neural": define_schema(
        "jaxfqe:Neural", "network optimizer refit per_step batch_size max_steps num_actions seed"
    ),
    "Regressor": define_schema(
        "jaxfqe:Regressor", "estimator per_action per_step max_iterations n_jobs"
    ),
    "Sieve": define_schema("jaxfqe:Sieve", "size form ridge num_actions"),
    "Streamed": define_schema("jaxfqe:Streamed", "model part_size"),
    "Tabular": define_schema(
        "jaxfqe:Tabular", "num_states num_actions unseen per_step method bounds"
    ),
    # The values of `Neural.network`
    "MLP": define_schema("jaxfqe.models.neural.networks:MLP", "widths"),
    "_Functions": define_schema(
        "jaxfqe.models.neural.networks:FunctionAdapter", "initializer apply"
    ),
    "_Module": define_schema("jaxfqe.models.neural.networks:ModuleAdapter", "module"),
    # Features
    "Encoder": define_schema("jaxfqe.features:Encoder", "function head num_actions"),
    "OneHot": define_schema("jaxfqe.features:OneHot", "num_states num_actions"),
    "Polynomial": define_schema("jaxfqe.features:Polynomial", "num_actions degree action_degree"),
    "RadialBasis": define_schema("jaxfqe.features:RadialBasis", "num_actions num_centers width"),
    "RandomFourier": define_schema(
        "jaxfqe.features:RandomFourier", "num_actions num_features length_scale seed"
    ),
    "Splines": define_schema("jaxfqe.features:Splines", "num_actions size form"),
    "TileCoding": define_schema("jaxfqe.features:TileCoding", "num_actions num_tilings num_tiles"),
    # Resampling
    "ByCluster": define_schema("jaxfqe:ByCluster", "cluster"),
    "ByEpisode": define_schema("jaxfqe:ByEpisode"),
    "ByTransition": define_schema("jaxfqe:ByTransition"),
    "Exponential": define_schema("jaxfqe:Exponential"),
    "Subsampled": define_schema("jaxfqe:Subsampled", "gamma"),
}

# Functions that environments return in their policies, and public modules whose name can change.
OBJECT_PATHS = {
    "_feedback": "jaxfqe.envs.linear_quadratic:_compute_feedback",
    "_noisy_feedback": "jaxfqe.envs.linear_quadratic:_sample_feedback",
    "_pump": "jaxfqe.envs.mountain_car:_compute_pumping_probabilities",
    "jaxfqe.inference.bounds": "jaxfqe:bounds",
    "jaxfqe.inference.theory": "jaxfqe:theory",
}

# A policy can close over a fitted Q-function, so the classes of `.fqe` files are hashed too.
# They use their stored name, with these exceptions.
_NAMES_BY_STORED_NAME = {
    "LinearBasis": "Basis",
    "StepFeatures": "_Featurized",
    "SieveColumns": "_Columns",
    "Bumps": "_Bumps",
    "Waves": "_Waves",
    "Cells": "_Cells",
    "Tiles": "_Tiles",
    "Monomials": "_Monomials",
}


@functools.cache
def get_class_schemas() -> dict[type, tuple[str, Schema]]:
    """Return the stable name and the schema of each class that has them."""
    stored = {_NAMES_BY_STORED_NAME.get(name, name): schema for name, schema in SCHEMAS.items()}
    schemas = stored | CLASS_SCHEMAS
    return {schema.resolve_class(): (name, schema) for name, schema in schemas.items()}


@functools.cache
def get_stable_names() -> dict[object, str]:
    """Return the stable name of each class, function and module that has one."""
    names = {pkgutil.resolve_name(path): name for name, path in OBJECT_PATHS.items()}
    return names | {cls: name for cls, (name, _) in get_class_schemas().items()}
