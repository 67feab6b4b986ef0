"""Users' networks. Each test covers several settings, since each compiles its own program."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxfqe as fqe
from jaxfqe.policies import ActionDistribution, TimeVarying
from tests import oracles
from tests.models.neural.problems import ENV, build_quadratic_log

KEY = jax.random.key(0)
LOG = oracles.draw_log(3, num_episodes=120, num_states=4, num_actions=2, max_length=6)
DATA, POLICY = oracles.build_episodes(LOG), oracles.draw_policy(3, 4, 2)


class Critic(nn.Module):
    @nn.compact
    def __call__(self, observation, action):
        inputs = jnp.concatenate([observation["meters"], observation["millimeters"], action])
        return nn.Dense(16)(inputs) ** 2


CRITIC = fqe.Neural(Critic())


def observe(state):
    return {"meters": state[..., :1], "millimeters": 1000 * state[..., 1:] + 5000}


class FeedbackPolicy(fqe.policies.Policy):
    """`-gain @ state`, plus or minus `noise`, which has the moments of Gaussian noise."""

    def __init__(self, gain, noise):
        self.gain, self.noise = np.array(gain), noise

    def choose(self, inputs):
        observation = inputs.observation
        state = np.hstack([observation["meters"], observation["millimeters"] / 1000 - 5])
        mean = -state @ self.gain.T
        action = np.stack([mean - self.noise, mean + self.noise], 1, dtype="f4")
        return ActionDistribution(np.full((len(mean), 2), 0.5, "f4"), action), np.int32(0)


def evaluate_feedback(gain, noise=0.0):
    data, initial = build_quadratic_log(observe)
    return fqe.evaluate(CRITIC, data, FeedbackPolicy(gain, noise), None, 0.9, initial)


@pytest.mark.parametrize("noise", [0.0, 0.7])
def test_flax_with_pytree_observations_and_continuous_actions_matches_the_closed_form(noise):
    fit = evaluate_feedback([[0.2, 0.6]], noise)
    assert fit.value == pytest.approx(ENV.value([[0.2, 0.6]], noise, discount=0.9), 0.01)
    assert fit.warnings == ()


def test_policy_with_a_divergent_cost_raises():
    with pytest.raises(ValueError, match="no fixed point"):
        evaluate_feedback([[0.0, -1.2]])


class Embedding(eqx.Module):
    layer: eqx.nn.Linear

    def __call__(self, state, step):
        return jnp.tanh(self.layer(jnp.append(jax.nn.one_hot(state, 4), step)))


def test_equinox_per_step_with_network_refits_and_an_excessive_learning_rate():
    network = Embedding(eqx.nn.Linear(5, 16, key=KEY))
    model = fqe.Neural(network, optax.sgd(1000.0), per_step=True, refit="network", batch_size=64)
    rules = np.stack([POLICY, POLICY[::-1]])
    result = fqe.bootstrap(KEY, model, DATA, TimeVarying(rules), 2, num_replicates=4)
    weights = np.vstack([np.ones(120), result.draws.draw_weights(120, np.arange(4))])
    expected = [oracles.compute_per_step_value(LOG, rules, row) for row in weights]
    np.testing.assert_allclose([result.estimate, *result.replicates], expected, 0.02)


def test_non_finite_gradients_raise():
    functions = (
        (lambda key, state: jnp.zeros((4, 3))),
        (lambda table, state: jnp.sqrt(table[state])),
    )
    with pytest.raises(ValueError, match="training diverged"):
        fqe.evaluate(fqe.Neural(functions), DATA, POLICY, 1)


@pytest.mark.quick
def test_network_that_returns_q_values_raises():
    functions = (
        (lambda key, state: np.zeros((4, 2), "f4")),
        (lambda q, state: jnp.asarray(q)[state]),
    )
    with pytest.raises(ValueError, match="Remove the output layer"):
        fqe.evaluate(fqe.Neural(functions), DATA, POLICY, 4)
