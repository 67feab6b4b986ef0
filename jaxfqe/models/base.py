"""The model interface: a model reduces a log once, to a function of episode weights."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import jax
import numpy as np
from jaxtyping import Float

from jaxfqe._core.executor import CostEstimate
from jaxfqe._core.typing import Array, PyTree, StatusCode
from jaxfqe._core.validation import OK
from jaxfqe.episodes import Episodes
from jaxfqe.models.checks import Residuals
from jaxfqe.models.diagnostics import Diagnostics
from jaxfqe.models.task import Task
from jaxfqe.policies import Policy


class QFunction(Protocol):
    """A fitted Q-function, which is a pytree."""

    def __call__(self, observation: PyTree, action: Array, step: Array | int = 0) -> Array:
        """Evaluate Q at one observation and action, or at a batch of both along leading axes.

        Args:
            observation: One observation, or a batch [...] of them.
            action: One action, or a batch [...] of them.
            step: Time step of a per-step fit, which may be traced. A fit that pools the steps has
                one Q-function, with the whole horizon ahead.

        Returns:
            Q-values of shape [...].
        """


class FitResult(NamedTuple):
    """One fit with its influences and diagnostics.

    Attributes:
        value: The policy's estimated value.
        influence: Derivative of `value` with respect to each episode's weight.
        diagnostics: The diagnostics that the model measures.
        parameters: The argument of `Model.fitted_q`.
        status: `Status` flags of the solver.
        residuals: The argument of `Estimator.get_residuals`.
    """

    value: Float[Array, ""]
    influence: Float[Array, " K"]
    diagnostics: Diagnostics = Diagnostics()
    parameters: PyTree = None
    status: StatusCode = OK
    residuals: PyTree = None


class Estimator(abc.ABC):
    """A pytree of statistics. Only `solve` is required; the other methods add speed or detail.

    Its methods are compiled, and are compiled again only when its structure or shapes change.

    Attributes:
        compiled: Set it to false if the methods cannot be traced.
    """

    compiled: ClassVar[bool] = True

    @abc.abstractmethod
    def solve(self, weights: Float[Array, " K"]) -> Float[Array, ""]:
        """Estimate the policy's value.

        Args:
            weights: Episode weights [K].

        Returns:
            The value, or NaN if the fit fails.
        """

    def analyze(self, weights: Float[Array, " K"]) -> FitResult:
        """Estimate the value with its influences and diagnostics.

        Args:
            weights: Episode weights [K].

        Returns:
            A `FitResult`, of which only the value is ever differentiated.
        """
        return FitResult(*jax.value_and_grad(self.solve)(weights))

    def tally(self, weights: Float[Array, "B K"]) -> PyTree:
        """Compute the weighted sufficient statistics that all policies share.

        Args:
            weights: Episode weights [B, K] of B replicates.

        Returns:
            The argument of `solve_batch`; by default, `weights`.
        """
        return weights

    def solve_batch(self, tally: PyTree) -> Float[Array, " B"]:
        """Estimate the value of each replicate in a batch.

        Args:
            tally: The result of `tally` for B replicates.

        Returns:
            The values [B], with NaN where a fit fails.
        """
        return jax.vmap(self.solve)(tally)

    def parameters_batch(self, weights: Float[Array, "B K"]) -> PyTree:
        """Fit the parameters of Q for each replicate in a batch.

        Args:
            weights: Episode weights [B, K].

        Returns:
            The `parameters` of `analyze`, with a trailing axis of size B on every array.
        """
        return jax.vmap(lambda row: self.analyze(row).parameters, out_axes=-1)(weights)

    def get_residuals(self, data: Episodes, residuals: PyTree) -> Residuals | None:
        """Arrange residuals by the rows of the log, for the model checks. It is not compiled.

        Args:
            data: The log of the task.
            residuals: The `residuals` of `analyze`.

        Returns:
            The residual and importance of each row, or None to skip the checks that need them.
        """
        return None

    @property
    def cost(self) -> CostEstimate:
        """The cost of one replicate, which determines the batch size."""
        return CostEstimate(4 * max(np.size(leaf) for leaf in jax.tree.leaves(self)))


@dataclasses.dataclass(frozen=True)
class Selection:
    """The model that a call fitted, and why.

    Attributes:
        model: The model with every choice made, which can be passed to another call, also under
            `jit`. It is None in a result that was loaded or has left a trace.
        description: The choices in a few words; empty if the model is the one that was passed.
        reasons: The evidence for the choices.
        model_error: The size of an approximation error for which the intervals allow.
    """

    model: Model | None = dataclasses.field(default=None, repr=False, metadata={"transient": True})
    description: str = ""
    reasons: tuple[str, ...] = ()
    model_error: float = 0.0

    def extend(self, model: Model, description: str, reason: str) -> Selection:
        """Return this selection after one more choice.

        Args:
            model: The model that the choice gives.
            description: The choice in a few words.
            reason: The evidence for it.

        Returns:
            A selection of `model`.
        """
        description = ", ".join(filter(None, (self.description, description)))
        return Selection(model, description, (*self.reasons, reason), self.model_error)


class Model(abc.ABC):
    """A class of Q-functions, or any other way to estimate a value from a log.

    Its methods run uncompiled, so they may call users' functions, and use NumPy on concrete data.

    Attributes:
        per_step: Whether Q depends on the time step. None means that it does not, unless `select`
            or `revise` decides otherwise.
    """

    per_step: bool | None = None

    @property
    def is_shift_equivariant(self) -> bool:
        """Whether a constant added to the rewards of fixed-length episodes only shifts the value.

        A bootstrap then subtracts a large constant first, which keeps float32 accurate.
        """
        return False

    def select(self, task: Task, policies: Sequence[Policy]) -> Selection:
        """Make the choices that depend on the log, before anything is fitted.

        Args:
            task: The validated arguments of `evaluate`.
            policies: All the target policies that will share the model.

        Returns:
            The model to fit. By default it is this one, fitted per step if a policy requires that.
        """
        if any(policy.depends_on_step for policy in policies):
            return Selection(self.get_per_step_model(required=True) or self)
        return Selection(self)

    def revise(self, selection: Selection, failed_check: str) -> Selection | None:
        """Choose another model after a fit has failed a check.

        Args:
            selection: The selection that was fitted.
            failed_check: "step" or "history".

        Returns:
            The selection to fit instead, or None to keep the fit and warn.
        """
        if (
            failed_check == "step"
            and selection.model
            and (model := selection.model.get_per_step_model())
        ):
            reason = "The residuals of a fit that pools the steps depend on the step."
            return selection.extend(model, "one fit per step", reason)
        return None

    def get_per_step_model(self, required: bool = False) -> Model | None:
        """Get the variant that fits each time step separately.

        Args:
            required: Whether the policy requires it, rather than the log suggests it.

        Returns:
            The variant, or None unless the user has left that choice open.
        """
        return None

    def wrap(self, wrapper: Callable[[Model], Model]) -> Model:
        """Apply a model of models, such as `DoublyRobust`, below any change of the observations.

        Args:
            wrapper: Builds the outer model from the one that fits Q.

        Returns:
            By default, `wrapper(self)`.
        """
        return wrapper(self)

    def summarize(self, task: Task) -> Any:
        """Do the preprocessing that all policies share.

        Args:
            task: The validated arguments of `evaluate`. Its policy must not be read.

        Returns:
            The `summary` argument of `prepare` and `fitted_q`.
        """
        return None

    @abc.abstractmethod
    def prepare(self, task: Task, summary: Any) -> tuple[Estimator, StatusCode]:
        """Build the estimator of the task's policy.

        Args:
            task: The validated arguments of `evaluate`.
            summary: The result of `summarize`.

        Returns:
            The estimator, and the `Status` flags of its input validation.

        Raises:
            ValueError: If a concrete input is invalid.
        """

    def fitted_q(self, summary: Any, parameters: PyTree) -> QFunction | None:
        """Build the Q-function that `evaluate` returns.

        Args:
            summary: The result of `summarize`.
            parameters: The `parameters` of `Estimator.analyze`.

        Returns:
            The Q-function, or None if the model fits none.
        """
        return None
