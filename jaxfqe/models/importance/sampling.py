"""Importance sampling: the logged rewards, weighted by their importance ratios."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import jax
from jaxtyping import Float

from jaxfqe._core.arrays import namespace, safe_divide, take
from jaxfqe._core.executor import CostEstimate
from jaxfqe._core.pytree import pytree
from jaxfqe._core.typing import Array, StatusCode
from jaxfqe._linalg.sparse import DenseMatrix, SparseMatrix, build_matrix
from jaxfqe.models.base import Estimator, FitResult, Model, Selection
from jaxfqe.models.diagnostics import Diagnostics
from jaxfqe.models.importance.propensities import (
    Propensities,
    PropensitySource,
    get_propensities,
    select_source,
    validate_source,
)
from jaxfqe.models.importance.ratios import (
    ImportanceWeights,
    RatioSums,
    build_importance_weights,
    compute_normalizers,
    compute_ratio_diagnostics,
    compute_ratios,
)
from jaxfqe.models.task import Task
from jaxfqe.policies import Policy

_CPU_BATCH_SIZE = 32  # the episode weights dominate the work, and should stay in the cache


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class ImportanceSampling(Model):
    """Importance sampling with logged or estimated propensities. It assumes no Markov property.

    It needs discrete actions and episodes with their first steps, and does not accept `initial`.

    Args:
        weighted: Whether to divide by the sum of the ratios at each step, instead of the number
            of episodes. This removes much variance, and adds a bias that vanishes in large logs.
        per_decision: Whether to weight each reward by the ratios up to its step, instead of those
            of the whole episode.
        propensity: "auto" tests the log's column against the logged actions, and estimates the
            propensities if there is none. "logged" uses the column without a test, "treatment"
            reads it as the probability of action 1 of two, and "estimated" ignores it.

    Raises:
        ValueError: If `propensity` is none of these.

    Examples:
        >>> import jaxfqe as fqe
        >>> data = fqe.Episodes.from_transitions(
        ...     episode=[0, 1, 2, 3],
        ...     observation=[0, 0, 0, 0],
        ...     action=[0, 0, 0, 1],
        ...     reward=[0.0, 1.0, 2.0, 4.0],
        ...     next_observation=[0, 0, 0, 0],
        ...     terminated=[True, True, True, True],
        ...     propensity=[0.5, 0.5, 0.5, 0.5],
        ... )
        >>> for weighted in (False, True):
        ...     fit = fqe.evaluate(fqe.ImportanceSampling(weighted), data, [[0.0, 1.0]])
        ...     print(f"{fit.value:.2f}")
        2.00
        4.00
    """

    weighted: bool = False
    per_decision: bool = True
    propensity: PropensitySource = dataclasses.field(default="auto", kw_only=True)

    def __post_init__(self) -> None:
        validate_source(self.propensity)

    @property
    def is_shift_equivariant(self) -> bool:
        return self.weighted

    def select(self, task: Task, policies: Sequence[Policy]) -> Selection:
        source, explanation = select_source(task, self.propensity)
        return dataclasses.replace(explanation, model=dataclasses.replace(self, propensity=source))

    def summarize(self, task: Task) -> Propensities:
        return get_propensities(task, self.propensity)

    def prepare(self, task: Task, summary: Propensities) -> tuple[Estimator, StatusCode]:
        ratios, _, status = compute_ratios(task, summary)
        if not self.per_decision:
            last_row = take(ratios.last_row, task.data.episode)
            ratios = ratios._replace(log_ratio=take(ratios.log_ratio, last_row))
        importance = build_importance_weights(task, ratios, self.weighted)
        diagnostics = compute_ratio_diagnostics(task, ratios, is_truncation_unsupported=True)
        return ImportanceEstimator.from_task(task, importance, diagnostics), status


@pytree
class ImportanceEstimator(Estimator):
    """The sum over the normalization groups of the weighted rewards over the normalizer."""

    reward_sums: SparseMatrix | DenseMatrix  # [groups, K]
    ratio_sums: RatioSums | None
    diagnostics: Diagnostics

    @classmethod
    def from_task(
        cls, task: Task, importance: ImportanceWeights, diagnostics: Diagnostics
    ) -> ImportanceEstimator:
        data, shape = task.data, (importance.num_groups, len(task.weights))
        reward = namespace(data.reward, data.valid).where(data.valid, data.reward, 0)
        terms = importance.row_weight * reward
        reward_sums = build_matrix(importance.group, data.episode, terms, shape, data.valid)
        return cls(reward_sums, importance.ratio_sums, diagnostics)

    @property
    def cost(self) -> CostEstimate:
        sums = self.reward_sums
        num_rows = len(sums.value) if isinstance(sums, DenseMatrix) else sums.column.shape[1]
        return CostEstimate(6 * num_rows, _CPU_BATCH_SIZE)

    def solve(self, weights: Float[Array, " K"]) -> Float[Array, ""]:
        return self.solve_batch(weights[None])[0]

    def solve_batch(self, tally: Float[Array, "B K"]) -> Float[Array, " B"]:
        normalizers = compute_normalizers(self.ratio_sums, tally.T)
        return safe_divide(self.reward_sums @ tally.T, normalizers).sum(0)

    def analyze(self, weights: Float[Array, " K"]) -> FitResult:
        return Estimator.analyze(self, weights)._replace(diagnostics=self.diagnostics)
