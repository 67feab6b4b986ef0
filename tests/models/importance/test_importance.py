import dataclasses

import jax
import numpy as np
import pytest

import jaxfqe as fqe
from tests import oracles

NUM_STATES, NUM_ACTIONS, MAX_LENGTH = 4, 3, 6
TABULAR, KEY = fqe.Tabular(NUM_STATES, NUM_ACTIONS), jax.random.key(0)


def build_ragged_log(seed, num_episodes=24):
    """Return terminated and truncated episodes of 1 to 6 steps, and a target policy."""
    rng = np.random.default_rng(seed)
    length = rng.integers(1, MAX_LENGTH + 1, num_episodes)
    length[0] = MAX_LENGTH
    behavior, target = rng.dirichlet(np.full(NUM_ACTIONS, 4), (2, NUM_STATES))
    target[0] = [0, 0.5, 0.5]
    states = [rng.integers(NUM_STATES, size=n + 1) for n in length]
    state = np.concatenate([s[:-1] for s in states])
    action = np.array([rng.choice(NUM_ACTIONS, p=behavior[s]) for s in state])
    terminated = np.zeros(len(state), bool)
    terminated[np.cumsum(length) - 1] = rng.random(num_episodes) < 0.6
    data = fqe.Episodes.from_transitions(
        episode=np.repeat(np.arange(num_episodes), length),
        observation=state,
        action=action,
        reward=rng.normal(1, 1, len(state)),
        next_observation=np.concatenate([s[1:] for s in states]),
        terminated=terminated,
        propensity=behavior[state, action],
    )
    return data, target


def compute_expected_value(
    data, target, horizon, discount, weights, weighted, per_decision=True, get_q_table=None
):
    """Evaluate the textbook sums. `get_q_table(episode, step)` returns Q-values [S, A]."""
    size, num_steps = data.num_episodes, horizon or MAX_LENGTH
    ratio, residual, initial_value = (
        np.ones((size, num_steps)),
        np.zeros((size, num_steps)),
        np.zeros(size),
    )

    def compute_state_value(k, t, state):
        return (
            0 if get_q_table is None or t == horizon else target[state] @ get_q_table(k, t)[state]
        )

    for row in np.flatnonzero(data.step < num_steps):
        k, t, s, a = data.episode[row], data.step[row], data.observation[row], data.action[row]
        ratio[k, t] = target[s, a] / data.propensity[row]
        next_value = (
            0 if data.terminated[row] else compute_state_value(k, t + 1, data.next_observation[row])
        )
        residual[k, t] = (
            data.reward[row]
            + discount * next_value
            - (get_q_table(k, t)[s, a] if get_q_table else 0)
        )
        initial_value[k] += compute_state_value(k, 0, s) * (t == 0)
    ratio = np.cumprod(ratio, 1) if per_decision else ratio.prod(1, keepdims=True)
    total = weights @ ratio if weighted else weights.sum()
    step_terms = weights @ (ratio * residual) / total
    return weights @ initial_value / weights.sum() + step_terms @ discount ** np.arange(num_steps)


@pytest.mark.quick
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("per_decision", [True, False])
def test_importance_sampling_matches_the_textbook(weighted, per_decision):
    model = fqe.ImportanceSampling(weighted, per_decision)
    for seed, (horizon, discount) in enumerate([(None, 1.0), (3, 0.9), (9, 0.5), (1, 1.0)]):
        data, target = build_ragged_log(seed)
        weights = np.random.default_rng(seed).integers(0, 4, data.num_episodes)
        fit = fqe.evaluate(model, data, target, horizon, discount, weights=weights)
        expected = compute_expected_value(
            data, target, horizon, discount, weights, weighted, per_decision
        )
        assert fit.value == pytest.approx(expected, rel=2e-5)


def fit_cross_fitted_q(data, target, horizon, discount, weights):
    """Return a `get_q_table`. A pooled Q has the whole horizon ahead at every step."""
    fold = np.arange(data.num_episodes) % 2
    tables = [
        oracles.compute_tabular_q(
            vars(data), target, horizon, discount, weights * (fold != held_out)
        )
        for held_out in (0, 1)
    ]
    return lambda episode, step: tables[episode % 2]


@pytest.mark.parametrize("weighted", [False, pytest.param(True, marks=pytest.mark.quick)])
def test_doubly_robust_refits_q_on_the_other_fold_in_every_replicate(weighted):
    (data, target), model = build_ragged_log(0), fqe.DoublyRobust(TABULAR, weighted)
    result = fqe.bootstrap(KEY, model, data, target, 4, 0.8, num_replicates=3)
    replicate_weights = np.asarray(result.draws.draw_weights(24, np.arange(3)), float)
    values = [result.estimate, *result.replicates]
    for value, weights in zip(values, [np.ones(24), *replicate_weights], strict=True):
        get_q_table = fit_cross_fitted_q(data, target, 4, 0.8, weights)
        expected = compute_expected_value(
            data, target, 4, 0.8, weights, weighted, get_q_table=get_q_table
        )
        assert value == pytest.approx(expected, rel=1e-4)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MeanRewardEstimator(fqe.models.Estimator):
    reward: jax.Array

    def solve(self, weights):
        return weights @ self.reward / weights.sum()

    def analyze(self, weights):
        return super().analyze(weights)._replace(parameters=self.solve(weights))


class MeanRewardModel(fqe.models.Model):
    """A user's model, whose Q takes no `step`: the mean initial reward, times the action id."""

    def prepare(self, task, summary):
        return MeanRewardEstimator(task.data.reward[task.data.start]), np.int32(0)

    def fitted_q(self, summary, parameters):
        return lambda observation, action: parameters * action.astype(parameters.dtype)


def test_doubly_robust_accepts_a_q_function_without_a_step_parameter():
    data, target = build_ragged_log(0)
    fit = fqe.evaluate(fqe.DoublyRobust(MeanRewardModel()), data, target, 4, 0.8)

    def get_q_table(episode, step):
        mean_reward = data.reward[data.start][1 - episode % 2 :: 2].mean()
        return np.tile(mean_reward * np.arange(NUM_ACTIONS), (NUM_STATES, 1))

    expected = compute_expected_value(
        data, target, 4, 0.8, np.ones(24), False, get_q_table=get_q_table
    )
    assert fit.value == pytest.approx(expected, rel=1e-4)


def test_doubly_robust_reads_a_per_step_q_function_at_each_step():
    data, target = build_ragged_log(0)
    model = dataclasses.replace(TABULAR, per_step=True)
    fits = [
        fqe.evaluate(model, data, target, 4, 0.8, weights=np.arange(24) % 2 != fold)
        for fold in (0, 1)
    ]
    tables = [[np.asarray(fit.q.table(step)) for step in range(4)] for fit in fits]
    expected = compute_expected_value(
        data, target, 4, 0.8, np.ones(24), False, get_q_table=lambda k, t: tables[k % 2][t]
    )
    fit = fqe.evaluate(fqe.DoublyRobust(model), data, target, 4, 0.8)
    assert fit.value == pytest.approx(expected, rel=1e-4)


def test_weighted_ratios_may_exceed_the_float_range():
    data, target = build_ragged_log(0)
    data = dataclasses.replace(data, propensity=data.propensity * np.float32(1e-20))
    fit = fqe.evaluate(fqe.ImportanceSampling(weighted=True, propensity="logged"), data, target)
    assert fit.value == pytest.approx(
        compute_expected_value(data, target, None, 1, np.ones(24), True), rel=1e-3
    )
    with pytest.raises(ValueError, match="diverged"):
        fqe.evaluate(fqe.ImportanceSampling(propensity="logged"), data, target)


def test_unsupported_target_policy_warns():
    data, _ = build_ragged_log(0)
    data = dataclasses.replace(data, action=data.action % 2)
    fit = fqe.evaluate(fqe.ImportanceSampling(), data, np.eye(NUM_ACTIONS)[[2] * NUM_STATES])
    assert fit.diagnostics.unseen_share == 1 and "have no data" in fit.warnings[0]


@pytest.mark.parametrize("model", [fqe.ImportanceSampling(), fqe.DoublyRobust(TABULAR)])
def test_missing_requirements_raise_with_their_name(model):
    data, target = build_ragged_log(0)
    with pytest.raises(ValueError, match="no `propensity`"):
        logged_model = dataclasses.replace(model, propensity="logged")
        fqe.evaluate(logged_model, dataclasses.replace(data, propensity=None), target)
    with pytest.raises(ValueError, match="Omit `initial`"):
        fqe.evaluate(model, data, target, initial=0)
    with pytest.raises(ValueError, match="lacks its first steps"):
        fqe.evaluate(model, dataclasses.replace(data, from_start=data.length > 1), target)


def test_logs_of_slightly_different_lengths_share_compiled_code(compilations):
    env, uniform = fqe.envs.gridworld(["S.G"]), np.full((3, 4), 0.25)
    logs = [fqe.envs.rollout(key, env, uniform, 200, 10) for key in jax.random.split(KEY, 8)]
    assert len({data.num_transitions for data in logs}) > 4
    compiling_call_count = 0
    for data in logs:
        compilations.clear()
        fqe.evaluate(fqe.DoublyRobust(fqe.Tabular(3, 4)), data, uniform, 10)
        compiling_call_count += bool(compilations)
    assert compiling_call_count <= 3
