"""Actors, which sample a policy's actions."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Shaped, UInt32

from jaxfqe._core.pytree import pytree, static
from jaxfqe._core.typing import Array, PRNGKey, StatusCode
from jaxfqe._core.validation import OK, require_ids
from jaxfqe.envs.base import Env
from jaxfqe.envs.categorical import compute_cdf, sample_index, take_flat
from jaxfqe.envs.finite import FiniteMDP
from jaxfqe.envs.tabulate import require_num_actions, tabulate_policy
from jaxfqe.policies import Policy, PolicyInputs, Sampler, map_rows

type Actor = TableActor | PolicyActor


class SampledActions(NamedTuple):
    """One action for each of n observations."""

    action: Shaped[Array, "n ..."]
    propensity: Float[Array, " n"] | None  # None if the policy does not provide it
    status: StatusCode


@pytree
class TableActor:
    """Samples from a table that is validated and accumulated once, instead of at every step."""

    probabilities: Float[Array, "S A"]
    cdf: UInt32[Array, "S A"]
    status: StatusCode

    def __call__(self, keys: PRNGKey, inputs: PolicyInputs) -> SampledActions:
        index = jax.vmap(sample_index, (0, None, 0))(keys, self.cdf, inputs.observation)
        action = index - inputs.observation * self.cdf.shape[1]
        return SampledActions(action, take_flat(self.probabilities, index), self.status)


@pytree
class PolicyActor:
    """Evaluates the policy at every step."""

    policy: Policy
    num_actions: int | None = static()  # None if the env's actions are not ids

    def __call__(self, keys: PRNGKey, inputs: PolicyInputs) -> SampledActions:
        if isinstance(self.policy, Sampler):  # a new sample, not one of its fixed ones
            action = map_rows(self.policy.function, keys, inputs.observation)
            sampled = SampledActions(action, None, OK)
        else:
            sampled = self._sample_from_distribution(keys, inputs)
        if self.num_actions is None:
            return sampled
        space, is_ignored = f"the env's {self.num_actions} actions", inputs.is_ignored
        range_status = require_ids(
            "action", sampled.action, self.num_actions, space, inputs.format_location, is_ignored
        )
        return sampled._replace(status=sampled.status | range_status)

    def _sample_from_distribution(self, keys: PRNGKey, inputs: PolicyInputs) -> SampledActions:
        distribution, status = self.policy.choose(inputs)
        rows = np.arange(inputs.size, dtype=np.int32)
        index = jax.vmap(sample_index)(keys, compute_cdf(distribution.probability))
        propensity = jnp.asarray(distribution.probability)[rows, index]
        if distribution.action is None:
            if self.num_actions is not None:
                require_num_actions(distribution.probability.shape[1], self.num_actions)
            return SampledActions(index, propensity, status)
        action = jnp.asarray(distribution.action)[rows, index]
        return SampledActions(action, propensity if is_discrete(action) else None, status)


def is_discrete(actions: Shaped[Array, "n ..."]) -> bool:
    """Return whether `actions` are ids, which have probabilities rather than densities."""
    return actions.ndim == 1 and actions.dtype.kind in "iu"


def build_actor(env: Env, policy: Policy) -> Actor:
    """Return the fastest actor for `policy` in `env`."""
    if isinstance(env, FiniteMDP) and not (policy.depends_on_step or isinstance(policy, Sampler)):
        table, status = tabulate_policy(policy, env.num_states, env.num_actions)
        return TableActor(table, compute_cdf(table), status)
    return PolicyActor(policy, getattr(env, "num_actions", None))
