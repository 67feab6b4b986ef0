"""The settings of the checkpoint and fingerprint fixtures in this directory.

`python -m tests.sweeps.saved.samples` writes the directories of the current checkpoint version.
Those of a released version are never rewritten, so the settings below must keep their values.
"""

import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxfqe as fqe
from jaxfqe import bounds, envs, features, policies, theory
from jaxfqe.sweeps.checkpoints import VERSION

DIRECTORY = Path(__file__).parent
BYTECODE_VERSION = (3, 14)  # the Python that fingerprinted the user-defined functions
TARGET, UNIFORM = np.tile([0.125, 0.625, 0.125, 0.125], (3, 1)), np.full((3, 4), 0.25)


def make_table_settings():
    problem = fqe.Problem(
        envs.gridworld(["S.G"], slip=0.25),
        loggers={"uniform": UNIFORM},
        targets={"target": policies.Table(TARGET)},
        horizons=[4],
        models={"tabular": fqe.Tabular(3, 4), "mean": fqe.LoggedReturn()},
    )
    return {"problems": {"corridor": problem}, "num_episodes": [30, 40], "levels": [0.5, 0.9]}


def make_env_policy_settings():
    env = envs.SplineMDP()
    models = {"linear": fqe.Linear(features.Polynomial(2))}
    problem = fqe.Problem(env, {"a": env.policy("a")}, {"b": env.policy("b")}, [2], models)
    resamplings = {"exponential": fqe.Exponential()}
    return {"problems": {"spline": problem}, "num_episodes": 40, "resamplings": resamplings}


def make_user_function_settings():
    problem = fqe.Problem(
        envs.MountainCar(),
        loggers={"on-policy": None},
        targets={"softmax": lambda state: jax.nn.softmax(state[1] * jnp.arange(3.0))},
        horizons=[3],
        models={"linear": fqe.Linear(lambda state, action: jnp.append(state, 1.0))},
        truth=lambda target, horizon: -horizon,
    )
    intervals = {"t": lambda result, level: bounds.student_t(result, level)}
    return {"problems": {"car": problem}, "num_episodes": 20, "intervals": intervals}


SWEEPS = {
    "finished": make_table_settings,
    "partial": make_table_settings,
    "env-policy": make_env_policy_settings,
    "user-function": make_user_function_settings,
}


def run_sweep(name, directory, **overrides):
    options = {"num_datasets": 4, "num_replicates": 50, "intervals": "percentile"}
    options |= SWEEPS[name]() | overrides
    return fqe.sweep(jax.random.key(7), folder=directory, progress=False, **options)


USER_ENV_SOURCE = """
import dataclasses
from jaxfqe import envs

@dataclasses.dataclass(frozen=True)
class Walk(envs.Env):
    scale: float = 2.0

    def reset(self, key):
        return self.scale

    def step(self, key, state, action):
        return envs.Step(state + action, self.scale, False)
"""


def make_user_env(source=USER_ENV_SOURCE):
    """Defined from `source`, since version 1 hashes the module and line number of a class."""
    namespace = {"__name__": "builtins"}
    exec(source, namespace)
    return namespace["Walk"]()


def make_library_values():
    """Everything of jaxfqe that the settings of a sweep can hold."""
    car, control, key = envs.MountainCar(), envs.LinearQuadratic(), jax.random.key(1)
    transition = np.array([[[0.5, 0.5]], [[0.25, 0.75]]])
    linear = fqe.Linear(features.OneHot(3, 4), ridge=0.5, per_step=True)
    return {
        "FiniteMDP": envs.FiniteMDP.from_arrays(transition, np.ones((2, 1)), np.array([1.0, 0.0])),
        "Gridworld": envs.gridworld(["S.G"], slip=0.25),
        "LinearQuadratic": control,
        "LinearQuadratic.policy": control.policy([[0.5, 0.25]]),
        "LinearQuadratic.gaussian_policy": control.gaussian_policy(key, [[0.5, 0.25]], 0.5),
        "MountainCar": car,
        "MountainCar.policy": car.policy(0.25),
        "SplineMDP.policy": envs.SplineMDP().policy("c"),
        "SplineMDP.value": envs.SplineMDP().value,
        "Table": policies.Table(TARGET),
        "ActionTable": policies.ActionTable(np.arange(3, dtype=np.int32)),
        "Function": policies.Function(car.policy()),
        "Host": policies.Host(car.policy(), "logits", 7),
        "TimeVarying": policies.TimeVarying(TARGET[None], 1),
        "Tabular": fqe.Tabular(3, 4, per_step=True),
        "Tabular.for_env": fqe.Tabular.for_env(envs.gridworld(["S.G"], slip=0.25)),
        "Linear": linear,
        "Sieve": fqe.Sieve(5),
        "Streamed": fqe.Streamed(fqe.Linear(features.OneHot(3, 4)), 100),
        "Neural": fqe.Neural(),
        "Neural with widths": fqe.Neural((8, 4), max_steps=10, seed=3),
        "Neural with functions": fqe.Neural((car.policy(0.5), car.policy(0.25))),
        "Neural with a module": fqe.Neural(control.policy([[0.5, 0.25]]).function),
        "Regressor": fqe.Regressor(Estimator(), per_step=True),
        "ImportanceSampling": fqe.ImportanceSampling(weighted=True, per_decision=False),
        "DoublyRobust": fqe.DoublyRobust(linear),
        "LoggedReturn": fqe.LoggedReturn(),
        "user-defined env": make_user_env(),
        "Encoder": features.Encoder(car.policy()),
        "Polynomial": features.Polynomial(2),
        "RadialBasis": features.RadialBasis(5),
        "RandomFourier": features.RandomFourier(6),
        "Splines": features.Splines(5),
        "TileCoding": features.TileCoding(3, 2),
        "ByEpisode": fqe.ByEpisode(),
        "ByCluster": fqe.ByCluster(np.arange(4, dtype=np.int32)),
        "ByTransition": fqe.ByTransition(),
        "Exponential": fqe.Exponential(),
        "Subsampled": fqe.Subsampled(0.7),
        "student_t": bounds.student_t,
        "empirical_bernstein": bounds.empirical_bernstein,
        "exact_value": envs.exact_value,
        "modules": [fqe, bounds, envs, features, policies, theory],
    }


class Estimator:
    """It has the attributes of a scikit-learn regressor, but no bytecode."""

    fit = predict = get_params = print


def write_fixtures():
    for name in ("finished", "env-policy", "user-function"):
        directory = DIRECTORY / f"{name}-v{VERSION}"
        shutil.rmtree(directory, ignore_errors=True)
        run_sweep(name, directory).to_frame().to_csv(directory / "table.csv", index=False)


if __name__ == "__main__":
    write_fixtures()
