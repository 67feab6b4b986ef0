"""The contract of all built-in features, and the values of each."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxfqe import Episodes
from jaxfqe.features import (
    Encoder,
    OneHot,
    Polynomial,
    RadialBasis,
    RandomFourier,
    Splines,
    TileCoding,
)

NUM_ROWS = 200
RNG = np.random.default_rng(0)
X = RNG.normal(size=(NUM_ROWS, 2)).astype(np.float32)
IDS, FORCES = RNG.integers(3, size=NUM_ROWS), RNG.normal(size=NUM_ROWS).astype(np.float32)
FEATURES = [RadialBasis(16), RandomFourier(32), TileCoding(4, 4), Polynomial(), Splines(5)]
for_all_features = pytest.mark.parametrize(
    "features", FEATURES, ids=lambda features: type(features).__name__
)


def build_log(observation=X, action=IDS, **options):
    return Episodes.from_transitions(
        episode=np.arange(len(action)) // 10,
        observation=observation,
        action=action,
        reward=np.zeros(len(action)),
        next_observation=observation,
        terminated=np.zeros(len(action)),
        **options,
    )


@jax.jit
def evaluate_rows(feature_map, observation, action):
    return jax.vmap(feature_map)(observation, action)


def compute_design(features, observation=X, action=IDS):
    return np.asarray(
        evaluate_rows(features.fit(build_log(observation, action)), observation, action), float
    )


def compute_residual_fraction(matrix, target):
    """Return the fraction of the variance of `target` outside the span of `matrix`."""
    return np.var(matrix @ np.linalg.lstsq(matrix, target)[0] - target) / np.var(target)


@for_all_features
def test_each_action_has_its_own_block(features):
    fitted = features.fit(build_log())
    blocks = jax.jit(jax.vmap(fitted.block))(X)
    assert fitted.num_blocks == 3
    expected = np.einsum("na,nk->nak", np.eye(3)[IDS], blocks).reshape(NUM_ROWS, -1)
    np.testing.assert_allclose(compute_design(features), expected, atol=1e-5)
    assert (
        compute_residual_fraction(compute_design(features), np.sin(X[:, 0]) + IDS * X[:, 1]) < 0.05
    )


@for_all_features
def test_features_are_scale_invariant(features):
    rescaled = X * np.float32([1e25, 1e-6]) + np.float32([0, 1e-5])
    np.testing.assert_allclose(
        compute_design(features, rescaled), compute_design(features), atol=1e-3
    )


@for_all_features
def test_a_continuous_action_is_one_more_column_of_a_pytree(features):
    observation = {"a": X[:, 0]}
    assert features.fit(build_log(observation, FORCES)).num_blocks == 1
    stacked = (
        compute_design(features, np.stack([X[:, 0], FORCES], 1)).reshape(NUM_ROWS, 3, -1).sum(1)
    )
    np.testing.assert_allclose(compute_design(features, observation, FORCES), stacked, atol=1e-4)


@for_all_features
def test_scaling_under_jit_ignores_padding_rows(features):
    features = dataclasses.replace(features, num_actions=3)
    padded = np.concatenate([X, np.full((30, 2), np.nan)]), np.append(IDS, np.full(30, 9))
    fit = jax.jit(lambda x, ids, valid: features.fit(build_log(x, ids, valid=valid)))
    fitted = fit(*padded, np.arange(NUM_ROWS + 30) < NUM_ROWS)
    np.testing.assert_allclose(evaluate_rows(fitted, X, IDS), compute_design(features), atol=1e-4)


@for_all_features
def test_constant_and_binary_columns_are_spanned(features):
    observation = np.stack([np.full(NUM_ROWS, 7), X[:, 0] > 0], 1).astype(np.float32)
    assert (
        compute_residual_fraction(compute_design(features, observation), observation[:, 1] + IDS)
        < 1e-6
    )


@pytest.mark.quick
def test_polynomials_span_exactly_their_degree():
    x, y = X.T.astype(float)
    quadratic = compute_design(Polynomial(2), X, FORCES)
    assert quadratic.shape[1] == 10
    assert compute_residual_fraction(quadratic, 1 + x * y - FORCES**2 + y * FORCES) < 1e-9
    assert compute_residual_fraction(quadratic, x**3) > 0.1


def test_random_fourier_features_approximate_their_kernel():
    design = compute_design(RandomFourier(4000, length_scale=1.0), X[:, 0], FORCES)
    points = np.stack([X[:, 0], FORCES], 1)
    points /= points.std(0)
    kernel = np.exp(-((points[:, None] - points) ** 2).sum(2) / 4)
    np.testing.assert_allclose(2 * design @ design.T / 4000, kernel, atol=0.1)


def test_radial_bases_and_tiles_keep_their_sum_far_from_the_data():
    for features, total in [(RadialBasis(16), 1), (TileCoding(4, 4), 4)]:
        np.testing.assert_allclose(
            evaluate_rows(features.fit(build_log()), 1e3 * X, IDS).sum(1), total, 1e-5
        )


@pytest.mark.quick
def test_one_hot_orders_pairs_by_action_and_then_state():
    states = np.arange(NUM_ROWS) % 4
    np.testing.assert_array_equal(compute_design(OneHot(), states), np.eye(12)[4 * IDS + states])
    np.testing.assert_array_equal(
        compute_design(OneHot(), divmod(states, 2)), compute_design(OneHot(), states)
    )


def test_an_encoder_is_linear_by_default_or_composes_with_a_head():
    def encode(observation):
        return jnp.tanh(observation["image"])

    observation, encoding = {"image": X}, np.tanh(X)
    for head in (None, Polynomial(2)):
        expected = compute_design(head or Polynomial(1), encoding)
        np.testing.assert_allclose(
            compute_design(Encoder(encode, head), observation), expected, atol=1e-4
        )
    assert Encoder(encode).fit(build_log(observation)).block({"image": X[0]}).shape == (3,)
    assert (
        compute_residual_fraction(
            compute_design(Encoder(encode), observation, FORCES), encoding[:, 0] * FORCES**2
        )
        < 1e-9
    )


@pytest.mark.parametrize(
    ("features", "data", "message"),
    [
        (Polynomial(num_actions=2), build_log(), r"action 2 in episode 0, row \d is outside"),
        (Polynomial(), build_log(action=IDS - 1), "action -1"),
        (Polynomial(9), build_log(np.tile(X, 10)), "would make 10,015,005 functions"),
        (TileCoding(), build_log(np.tile(X, 10)), "use RadialBasis"),
        (Splines(form="tensor"), build_log(np.tile(X, 10)), "form='additive'"),
        (Splines(form="product"), build_log(), "form is 'product'"),
        (RadialBasis(0), build_log(), "num_centers is 0"),
        (RandomFourier(length_scale=0), build_log(), "length_scale is 0"),
        (OneHot(), build_log(abs(X[:, 0])), "state .* in episode 0, row 0 is outside"),
        (OneHot(5), build_log(), "an observation has 2 columns"),
        (OneHot(), build_log(IDS, FORCES), "needs action ids"),
        (Encoder(jnp.log), build_log(), "the encoding is NaN or infinite in episode 0"),
    ],
)
def test_errors_name_the_invalid_input(features, data, message):
    with pytest.raises(ValueError, match=message):
        features.fit(data)


def test_jit_requires_num_actions_and_invalid_ids_give_nan():
    with pytest.raises(ValueError, match="Set `num_actions`"):
        jax.jit(Polynomial().fit)(build_log())
    assert np.isnan(jax.jit(Polynomial(num_actions=2).fit)(build_log())(X[0], 0)).all()


@pytest.mark.parametrize("dtype", [bool, np.int8, np.float16])
def test_traced_fits_accept_narrow_dtypes(dtype, tolerance):
    ids = (np.arange(NUM_ROWS) % 3 == 0).astype(dtype)
    specifications = [dataclasses.replace(features, num_actions=2) for features in FEATURES]
    fit = jax.jit(lambda features, ids: evaluate_rows(features.fit(build_log(ids, ids)), ids, ids))
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        np.testing.assert_array_equal(fit(OneHot(2, 2), ids), np.eye(4)[3 * ids.astype(int)])
        for features in specifications:
            assert fit.eval_shape(features, ids).dtype == jnp.zeros(()).dtype


def test_fits_to_logs_of_other_sizes_compile_nothing(compilations):
    for row_count in (NUM_ROWS, 130, 171):
        compilations.clear()
        data = build_log(X[:row_count], IDS[:row_count])
        for features in [*FEATURES, Encoder(jnp.tanh)]:
            features.fit(data)
        assert row_count == NUM_ROWS or not compilations
