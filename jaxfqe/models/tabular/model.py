"""The tabular model: its settings, and how a task becomes its estimator."""

from __future__ import annotations

import dataclasses
from typing import Any, Literal

import jax
import numpy as np
from jaxtyping import Int

from jaxfqe._core.arrays import as_float, namespace, take
from jaxfqe._core.compat import is_concrete
from jaxfqe._core.indexing import scatter_set
from jaxfqe._core.padding import get_power_of_two
from jaxfqe._core.typing import PyTree, StatusCode
from jaxfqe._core.validation import require_ids, require_integer
from jaxfqe._linalg.bellman import Method, validate_method
from jaxfqe.models.base import Estimator, Model
from jaxfqe.models.tabular.bounds import Bounds, TabularDynamics, compute_bounds
from jaxfqe.models.tabular.counts import EpisodeCounts, count_transitions
from jaxfqe.models.tabular.estimator import TabularEstimator
from jaxfqe.models.tabular.graph import TransitionGraph, index_log
from jaxfqe.models.tabular.process import DecisionRule
from jaxfqe.models.tabular.q import TabularQ
from jaxfqe.models.task import Task, require_whole_episodes
from jaxfqe.models.transitions import get_dense_probabilities
from jaxfqe.policies import Policy, PolicyInputs

_MAX_PLUG_IN_STATES = 8192
_PER_STEP = "a table per step"

type Summary = tuple[EpisodeCounts, StatusCode]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Tabular(Model):
    """FQE with one value for each pair of an integer-coded state and action.

    Its cost depends on the pairs in the log, not on the size of the table.

    Args:
        num_states: S. States are the integers from 0 to S - 1.
        num_actions: A. Actions are the integers from 0 to A - 1.
        unseen: With "pool", an action without data takes its state's logged transitions, and a
            state without data the mean logged value. With "zero", both get Q = 0, as in the papers.
        per_step: Whether to fit each time step on its own transitions (Wang et al.), instead of
            pooling all steps (Hao et al.). None pools them unless the log shows that the step
            matters, or `unseen` or `method` asks for the papers' estimator.
        method: "recursion" (Algorithm 2), "plug_in" ((A.2), whose cost grows with the logarithm
            of the horizon), or None for the faster one on the device. They give the same values.
        bounds: Upper bounds on the log's sizes, such as `Bounds(successors=4)`. They make the model
            much faster under `jit`, which otherwise assumes the worst case.

    Raises:
        ValueError: If an argument is out of range.

    Examples:
        >>> import jaxfqe as fqe
        >>> data = fqe.Episodes.from_transitions(
        ...     episode=[0, 0], observation=[0, 1], action=[0, 0], reward=[1.0, 2.0],
        ...     next_observation=[1, 0], terminated=[False, True],
        ... )
        >>> fit = fqe.evaluate(fqe.Tabular(2, 1), data, [0, 0], discount=0.5)
        >>> fit.q.table().tolist()
        [[2.0], [2.0]]
    """

    num_states: int
    num_actions: int
    unseen: Literal["pool", "zero"] = "pool"
    per_step: bool | None = None
    method: Method | None = None
    bounds: Bounds = dataclasses.field(default_factory=Bounds)

    @classmethod
    def for_env(cls, env: TabularDynamics, **options: Any) -> Tabular:
        """Create the model with the sizes and bounds of a simulator.

        Args:
            env: An `envs.FiniteMDP`.
            **options: `unseen`, `per_step` or `method`.

        Returns:
            A model whose `bounds` hold for every log of `env`.
        """
        return cls(env.num_states, env.num_actions, bounds=compute_bounds(env), **options)

    def __post_init__(self) -> None:
        for name in ("num_states", "num_actions"):
            object.__setattr__(self, name, require_integer(name, getattr(self, name), 1, 2**31 - 2))
        if self.unseen not in ("pool", "zero"):
            raise ValueError(f"unseen is {self.unseen!r}, but must be 'pool' or 'zero'.")
        validate_method(self.method)

    @property
    def is_shift_equivariant(self) -> bool:
        return self.unseen == "pool"

    def get_per_step_model(self, required: bool = False) -> Tabular | None:
        # A pooled table serves a time-varying policy too.
        is_open = self.per_step is None and self.unseen == "pool" and self.method is None
        return dataclasses.replace(self, per_step=True) if is_open and not required else None

    def summarize(self, task: Task) -> Summary:
        data, is_padding = task.data, ~task.data.valid
        states = self.num_states, f"the model's {self.num_states} states"
        actions = self.num_actions, f"the model's {self.num_actions} actions"
        locate = data.format_row_location
        status = require_ids("state", data.observation, *states, locate, is_padding)
        status |= require_ids("action", data.action, *actions, locate, is_padding)
        is_exempt = is_padding | data.terminated
        status |= require_ids("next state", data.next_observation, *states, locate, is_exempt)
        initial, starts, initial_status = task.starts(True)
        status |= initial_status | require_ids(
            "state", initial.observation, *states, initial.format_location, starts.mass == 0
        )
        num_time_steps = None
        if self.per_step:
            status |= require_whole_episodes(data, _PER_STEP)
            num_time_steps = task.get_num_steps(_PER_STEP)
        log, bounds_status = index_log(data, (self.num_states, self.num_actions), self.bounds)
        if self.method == "plug_in" and len(log.graph.state) > _MAX_PLUG_IN_STATES + 1:
            raise ValueError(
                f"method='plug_in' builds a dense matrix of at most {_MAX_PLUG_IN_STATES:,} "
                f"states, but the log needs {len(log.graph.state):,}. Use method='recursion'."
            )
        initial_states = initial.observation.astype(np.int32)
        counts = count_transitions(task, log, num_time_steps, initial_states, starts)
        return counts, status | bounds_status

    def prepare(self, task: Task, summary: Summary) -> tuple[Estimator, StatusCode]:
        counts, status = summary
        horizon = counts.num_time_steps if self.per_step else task.horizon
        num_rules = horizon if task.policy.depends_on_step else 1
        if num_rules is None:
            raise ValueError("a time-varying policy needs a `horizon`, but horizon is None.")
        steps = np.arange(num_rules, dtype=np.int32)
        rules, policy_status = self._query_policy(task.policy, counts.graph, steps)
        pooling = as_float(self.unseen == "pool")
        estimator = TabularEstimator(
            counts, rules, task.discount, pooling, None, horizon, self.method, horizon
        )
        if horizon is None:
            absorption = estimator.analyze_absorption(task.weights)
            num_steps = None
            if is_concrete(absorption):  # a power of 4, since each value is a program
                num_steps = get_power_of_two(int(int(absorption.num_steps) ** 0.5)) ** 2
            estimator = dataclasses.replace(
                estimator, absorption=absorption, expected_steps=num_steps
            )
        return estimator, status | policy_status

    def fitted_q(self, summary: Summary, parameters: PyTree) -> TabularQ:
        graph, shape = summary[0].graph, (self.num_states, self.num_actions)
        pair_q, default_q = parameters
        return TabularQ(graph.state, graph.pair_state, graph.pair_action, pair_q, default_q, shape)

    def _query_policy(
        self, policy: Policy, graph: TransitionGraph, steps: Int[np.ndarray, " T"]
    ) -> tuple[DecisionRule, StatusCode]:
        """Query `policy` once per distinct state and step, instead of once per transition."""
        xp, num_states = namespace(graph.state), len(graph.state)
        states = xp.where(graph.state < self.num_states, graph.state, graph.state[0])
        states = xp.tile(states, len(steps))
        inputs = PolicyInputs(
            states,
            lambda i: f"state {states[i]}" if xp is np else "a state",
            steps.repeat(num_states),
        )
        distribution, status = policy.choose(inputs)
        table, ids_status = get_dense_probabilities(
            distribution, self.num_actions, inputs.format_location
        )
        if table.shape[1] != self.num_actions:
            raise ValueError(
                f"the policy has {table.shape[1]} actions but the model has {self.num_actions}. "
                "Return one probability for each action."
            )
        table = table.reshape(len(steps), num_states, -1)
        empty_mask = np.zeros((num_states, self.num_actions + 1), bool)
        is_logged = scatter_set(empty_mask, (graph.pair_state, graph.pair_action), True)
        is_unlogged = as_float(~is_logged[None, :, :-1])
        is_valid = graph.pair_action < self.num_actions
        pairs = graph.pair_state, xp.where(is_valid, graph.pair_action, 0)
        pair_probability = take(table.transpose(1, 2, 0), pairs).T * as_float(is_valid)[None]
        return DecisionRule(pair_probability, (table * is_unlogged).sum(2)), status | ids_status
