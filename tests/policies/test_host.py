"""Policies in NumPy, scikit-learn and torch, with and without `Host`."""

import jax
import numpy as np
import pytest

from jaxfqe import Episodes
from jaxfqe._core.validation import Status
from jaxfqe.policies import Deterministic, Host, PolicyInputs, as_policy

RNG = np.random.default_rng(0)
POINTS = RNG.normal(size=(11, 3)).astype(np.float32)
WEIGHTS = RNG.normal(size=(3, 4))
TABLE = np.array([[0.5, 0.5], [1.0, 0.0], [0.25, 0.75]])


def build_log(observations):
    return Episodes.from_transitions(
        episode=np.arange(10) // 5,
        observation=observations[:-1],
        action=np.zeros(10, int),
        reward=np.zeros(10),
        next_observation=observations[1:],
        terminated=np.arange(10) == 4,
    )


LOG, STATES = build_log(POINTS), build_log(np.arange(11) % 3)
INPUTS = PolicyInputs.from_observations(LOG, np.arange(10))


def compute_softmax(observations):
    odds = np.exp(np.asarray(observations) @ WEIGHTS)
    return odds / odds.sum(-1, keepdims=True)


def to_dense(distribution, num_actions=4):
    """Return the probability [n, A] of every action."""
    if distribution.action is None:
        return distribution.probability
    return np.einsum(
        "nm,nma->na", distribution.probability, np.eye(num_actions)[distribution.action]
    )


@pytest.mark.quick
def test_each_used_row_is_evaluated_once_in_batches():
    batches = []
    policy = Host(lambda batch: batches.append(batch) or compute_softmax(batch), batch_size=4)
    distribution, status = policy.choose(PolicyInputs.from_next_observations(LOG))
    is_nonterminal = ~LOG.terminated
    assert [len(batch) for batch in batches] == [4, 4, 1]
    np.testing.assert_array_equal(np.concatenate(batches), POINTS[1:][is_nonterminal])
    np.testing.assert_allclose(
        distribution.probability[is_nonterminal], compute_softmax(POINTS[1:])[is_nonterminal], 1e-6
    )
    assert status == 0


def test_a_function_may_overwrite_its_input_and_reuse_its_output():
    buffer = np.empty((2, 4), np.float32)

    def policy(batch):
        buffer[:] = compute_softmax(batch)
        batch[:] = 0
        return buffer

    distribution, _ = Host(policy, batch_size=2).choose(PolicyInputs(LOG.observation, str))
    np.testing.assert_allclose(distribution.probability, compute_softmax(POINTS[:-1]), 1e-6)
    assert LOG.observation.all()


def test_logits_action_ids_and_continuous_actions():
    logits = Host(lambda batch: batch @ WEIGHTS + 1e3, "logits").choose(INPUTS)[0]
    np.testing.assert_allclose(logits.probability, compute_softmax(POINTS[:-1]), 1e-6)
    greedy = Host(lambda batch: compute_softmax(batch).argmax(1)).choose(INPUTS)[0]
    np.testing.assert_array_equal(
        to_dense(greedy).argmax(1), compute_softmax(POINTS[:-1]).argmax(1)
    )
    vectors = Host(lambda batch: -batch, "actions").choose(INPUTS)[0]
    np.testing.assert_array_equal(vectors.action[:, 0], -POINTS[:-1])


def test_under_jit_and_vmap_it_is_a_callback():
    @jax.jit
    def query_policy(policy, points):
        distribution, status = jax.vmap(
            lambda sample: policy.choose(PolicyInputs.from_next_observations(build_log(sample)))
        )(points)
        return distribution.probability, status

    points = np.stack([POINTS, 2 * POINTS])
    probability, status = query_policy(Host(compute_softmax), points)
    np.testing.assert_allclose(probability[:, 5:], compute_softmax(points[:, 6:]), 1e-5)
    assert not status.any()
    assert (query_policy(Host(np.exp), points)[1] == Status.BAD_PROBABILITIES).all()


def test_untraceable_functions_of_one_observation_run_in_a_loop():
    np.testing.assert_allclose(
        as_policy(compute_softmax).choose(INPUTS)[0].probability, compute_softmax(POINTS[:-1]), 1e-6
    )
    np.testing.assert_array_equal(
        Deterministic(np.negative).choose(INPUTS)[0].action[:, 0], -POINTS[:-1]
    )
    for lookup in (TABLE, dict(enumerate(TABLE.tolist()))):
        distribution, _ = as_policy(lookup.__getitem__).choose(
            PolicyInputs.from_observations(STATES, np.arange(10))
        )
        np.testing.assert_array_equal(distribution.probability, TABLE[STATES.observation])


def test_errors_of_unwrapped_functions_suggest_host():
    with pytest.raises(IndexError, match=r"policies\.Host"):
        as_policy(lambda batch: np.asarray(batch)[:, :2]).choose(INPUTS)
    with pytest.raises(jax.errors.TracerArrayConversionError, match=r"policies\.Host"):
        jax.jit(lambda points: as_policy(compute_softmax).choose(PolicyInputs(points, str)))(POINTS)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (Host(lambda batch: batch @ WEIGHTS), '(?s)in episode 0, row 0.*returns="logits"'),
        (Host(lambda batch: [0.5, 0.5]), r"shape \(2,\) for 10 observations"),
        (Host(lambda batch: ["left"] * len(batch)), "'left', which is not a number"),
        (Host(lambda batch: batch[:, 0] * np.nan), "NaN or infinite in episode 0, row 0"),
        (Host(compute_softmax, "scores"), "returns is 'scores'"),
        (Host(compute_softmax, batch_size=0), "batch_size is 0"),
    ],
)
def test_errors_name_the_invalid_argument_or_output(policy, message):
    with pytest.raises(ValueError, match=message):
        policy.choose(INPUTS)


def test_a_classifier_trained_on_a_subset_of_actions_keeps_its_ids():
    models = pytest.importorskip("sklearn.linear_model")
    classifier = models.LogisticRegression().fit(POINTS, np.where(POINTS[:, 0] > 0, 3, 1))
    expected = np.zeros((10, 4))
    expected[:, [1, 3]] = classifier.predict_proba(POINTS[:-1])
    for policy in (classifier, classifier.predict_proba):
        np.testing.assert_allclose(to_dense(as_policy(policy).choose(INPUTS)[0]), expected, 1e-6)
    for policy in (Host(classifier, "actions"), as_policy(classifier.predict)):
        np.testing.assert_array_equal(to_dense(policy.choose(INPUTS)[0]), expected.round())
    regressor = models.LinearRegression().fit(POINTS, POINTS @ WEIGHTS)
    action = as_policy(regressor).choose(INPUTS)[0].action[:, 0]
    np.testing.assert_allclose(action, POINTS[:-1] @ WEIGHTS, atol=1e-5)


def test_a_pipeline_on_state_ids():
    tree = pytest.importorskip("sklearn.tree").DecisionTreeClassifier()
    pipeline = pytest.importorskip("sklearn.pipeline").make_pipeline(tree)
    pipeline.fit([[0], [1], [2]], [2, 0, 2])
    distribution, _ = as_policy(pipeline.predict_proba).choose(
        PolicyInputs.from_observations(STATES, np.arange(3))
    )
    assert to_dense(distribution).argmax(1).tolist() == [2, 0, 2]


def test_a_torch_module_runs_in_evaluation_mode_and_its_mode_is_restored():
    torch = pytest.importorskip("torch")
    linear = torch.nn.Linear(3, 4, bias=False, dtype=torch.float64)
    linear.weight.data = torch.tensor(WEIGHTS.T)
    module = torch.nn.Sequential(torch.nn.Dropout(0.5), linear, torch.nn.Softmax(-1))

    def build_categorical(batch):
        return torch.distributions.Categorical(logits=linear(torch.as_tensor(batch).double()))

    for policy in (module, Host(module[:2], "logits"), Host(build_categorical), build_categorical):
        distribution, _ = as_policy(policy).choose(INPUTS)
        np.testing.assert_allclose(distribution.probability, compute_softmax(POINTS[:-1]), 1e-6)
    assert all(submodule.training for submodule in module.modules())
