"""Small random logs, and FQE implemented from its definition in float64 NumPy."""

import jax
import numpy as np

import jaxfqe as fqe


def draw_log(seed, num_episodes=40, num_states=6, num_actions=3, max_length=8):
    """Return the columns of ragged episodes: terminated, truncated, and of length 1."""
    rng = np.random.default_rng(seed)
    length = rng.integers(1, max_length + 1, num_episodes)
    num_rows, last_row = length.sum(), np.cumsum(length) - 1
    next_state = rng.integers(num_states, size=num_rows)
    state = np.roll(next_state, 1)
    state[last_row - length + 1] = rng.integers(num_states, size=num_episodes)
    action = rng.integers(num_actions, size=num_rows)
    terminated = np.zeros(num_rows, bool)
    terminated[last_row] = rng.random(num_episodes) < 0.15 * max_length / 2
    return {
        "episode": np.repeat(np.arange(num_episodes), length),
        "observation": state,
        "action": action,
        "reward": np.sin(state + 2.0 * action) + 1 + rng.normal(size=num_rows).astype("f4") / 4,
        "next_observation": next_state,
        "terminated": terminated,
        "propensity": np.full(num_rows, 1 / num_actions),
    }


def build_episodes(log):
    return fqe.Episodes.from_transitions(**log)


def draw_policy(seed, num_states=6, num_actions=3):
    return np.random.default_rng(seed).dirichlet(np.full(num_actions, 3.0), num_states)


def get_initial_rows(log):
    return np.flatnonzero(np.diff(log["episode"], prepend=-1))


def get_row_weights(log, weights):
    episode = log["episode"]
    return np.ones(len(episode)) if weights is None else np.asarray(weights, float)[episode]


def compute_tabular_q(log, policy, horizon, discount=1.0, weights=None, pool=True):
    """Return Q [S, A]. A backup averages the targets of a pair, else of its state, else all V."""
    state, action, next_state = log["observation"], log["action"], log["next_observation"]
    row_weight = get_row_weights(log, weights)
    pair = state * policy.shape[1] + action
    count = np.bincount(pair, row_weight, policy.size).reshape(policy.shape)
    state_count = count.sum(1, keepdims=True)
    q = np.zeros(policy.shape)
    for _ in range(horizon):
        target = log["reward"] + discount * ~log["terminated"] * (policy * q).sum(1)[next_state]
        total = np.bincount(pair, row_weight * target, policy.size).reshape(policy.shape)
        q = total / np.where(count > 0, count, 1)
        if pool:
            q = np.where(
                count > 0,
                q,
                total.sum(1, keepdims=True) / np.where(state_count > 0, state_count, 1),
            )
            q = np.where(state_count > 0, q, (state_count * policy * q).sum() / state_count.sum())
    return q


def compute_tabular_value(log, policy, horizon, discount=1.0, weights=None, pool=True):
    q = compute_tabular_q(log, policy, horizon, discount, weights, pool)
    return np.average(
        (policy * q).sum(1)[log["observation"][get_initial_rows(log)]], weights=weights
    )


def compute_per_step_value(log, rules, weights):
    """Return the tabular value of the `rules` [T, S, A], with each step fitted on its own rows."""
    episode, state = log["episode"], log["observation"]
    steps = np.arange(len(episode)) - np.searchsorted(episode, episode)
    pair, values = state * rules.shape[2] + log["action"], np.zeros(rules.shape[1])
    for step in reversed(range(len(rules))):
        target = log["reward"] + ~log["terminated"] * values[log["next_observation"]]
        weight = (steps == step) * weights[episode]
        q = np.bincount(pair, weight * target) / np.bincount(pair, weight)
        values = (rules[step] * q.reshape(rules.shape[1:])).sum(1)
    return np.average(values[state[steps == 0]], weights=weights)


def compute_linear_value(log, table, policy, horizon, discount=1.0, weights=None, ridge=None):
    """Regress each backup on the features `table` [S, A, d]; with no `ridge`, add an intercept."""
    if ridge is None:
        table = np.concatenate([table, np.ones_like(table[..., :1])], -1)
    state = log["observation"]
    row_weight = get_row_weights(log, weights)
    features, mean_features = table[state, log["action"]], np.einsum("sa,sad->sd", policy, table)
    next_features = mean_features[log["next_observation"]] * ~log["terminated"][:, None]
    weighted = (row_weight[:, None] * features).T
    inverse = np.linalg.pinv(weighted @ features + (ridge or 0) * np.eye(features.shape[1]), 1e-13)
    reward, operator = inverse @ (weighted @ log["reward"]), inverse @ (weighted @ next_features)
    coefficients = np.zeros(features.shape[1])
    for _ in range(horizon):
        coefficients = reward + discount * operator @ coefficients
    return np.average(mean_features[state[get_initial_rows(log)]] @ coefficients, weights=weights)


def build_one_step_log(reward, action=0):
    """Return a log with one state, and one episode of length 1 for each `reward`."""
    zeros = np.zeros(len(reward), int)
    return fqe.Episodes.from_transitions(
        episode=np.arange(len(reward)),
        observation=zeros,
        action=zeros + action,
        reward=reward,
        next_observation=zeros,
        terminated=zeros + 1,
    )


def bootstrap_mean(sample, seed=0, **options):
    """Bootstrap FQE with one state, action and step, whose estimate is the mean of `sample`."""
    model, data = fqe.Tabular(1, 1), build_one_step_log(sample)
    return fqe.bootstrap(jax.random.key(seed), model, data, [0], 1, **options)
