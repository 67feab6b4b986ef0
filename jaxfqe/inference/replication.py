"""The bootstrap of several models and policies under the same random weights."""

from __future__ import annotations

import contextlib
import dataclasses
import operator
from collections.abc import Generator, Sequence

import numpy as np
from jaxtyping import Float

from jaxfqe._core.arrays import count_true, namespace
from jaxfqe._core.compat import is_eager
from jaxfqe._core.devices import is_multi_host
from jaxfqe._core.executor import concatenate_results
from jaxfqe._core.hosts import all_gather_hosts, get_host_shard, require_same_on_all_hosts
from jaxfqe._core.progress import create_progress_bar
from jaxfqe._core.threads import run_in_background
from jaxfqe._core.typing import Array, PRNGKey, PyTree, Scalar, StatusCode
from jaxfqe._core.validation import Status, require, require_integer
from jaxfqe.episodes import Episodes
from jaxfqe.inference.batching import solve_replicates
from jaxfqe.inference.centering import center_rewards, shift_result
from jaxfqe.inference.fitting import build_task
from jaxfqe.inference.resampling import ByEpisode, Resampling, ResamplingState
from jaxfqe.inference.result import Bootstrap
from jaxfqe.inference.selection import (
    CheckedFit,
    ModelWithPolicies,
    PreparedModel,
    prepare_model,
    revise_model,
    select_model,
)
from jaxfqe.models import Task

MAX_REPLICATE_COUNT = 10_000_000
_ONE_UNIT_MESSAGE = (
    "an interval needs at least 2 episodes (or clusters), but the log has 1. Check the episode "
    "ids, or call `evaluate` for the estimate alone."
)


@dataclasses.dataclass(frozen=True)
class BootstrapConfig:
    """Which replicates to compute, and how."""

    key: PRNGKey
    resampling: Resampling
    indices: range
    batch_size: int | None
    progress: bool
    keeps_pooling: bool  # even after a failed step check


def build_config(
    key: PRNGKey,
    num_replicates: int,
    resampling: Resampling | None,
    extend: Bootstrap | None,
    batch_size: int | None,
    progress: bool,
) -> BootstrapConfig:
    """Validate the arguments that `bootstrap` and `compare` add to those of `evaluate`."""
    count = require_integer("num_replicates", num_replicates, 1, MAX_REPLICATE_COUNT)
    if not isinstance(resampling := resampling or ByEpisode(), Resampling):
        raise TypeError(f"resampling is {resampling!r}, not a scheme such as `jaxfqe.ByEpisode()`.")
    if batch_size is not None:
        batch_size = require_integer("batch_size", batch_size)
    start = 0 if extend is None else len(extend.replicates)
    # An extension continues a pooled fit, such as that of a trace or of a file without checks.
    keeps_pooling = extend is not None and (not extend.checks or "step" in extend.checks)
    indices = range(start, start + count)
    return BootstrapConfig(key, resampling, indices, batch_size, progress, keeps_pooling)


def run_bootstrap(
    config: BootstrapConfig,
    models: Sequence[ModelWithPolicies],
    data: Episodes,
    horizon: int | None,
    discount: Scalar,
    initial: PyTree | None,
) -> list[Bootstrap]:
    """Return one result for each policy of each model, in order."""
    resampling = config.resampling
    units = data.split_into_transitions() if resampling.splits_episodes else data
    task, status = build_task(units, models[0].policies[0], horizon, discount, initial)
    state = resampling.create_state(config.key, units.remove_padding())
    status |= require(state.num_units >= 2, Status.TOO_FEW_EPISODES, lambda: _ONE_UNIT_MESSAGE)
    task, shift = center_rewards(task, [request.model for request in models])
    prepared = [select_model(request, task) for request in models]
    operands = [(model.estimators, model.statuses) for model in prepared], state, status
    if not (is_eager_call := is_eager(operands)) and not resampling.is_traceable:
        raise ValueError(f"{type(resampling).__name__} runs on the host. Call it outside jit.")
    run = _BootstrapRun(config, models, prepared, task, status, state, is_eager_call)
    values, fits = run.compute_replicates()

    xp, num_episodes = namespace(values, fits), count_true(data.is_episode)
    selections = [model.selection for model in run.prepared for _ in model.estimators]
    # Only independent episodes can have been mistaken for independent users.
    is_grouped = state.cluster is not None or resampling.splits_episodes
    results = (
        Bootstrap(
            fit.value,
            xp.where((fit.status == 0) & xp.isfinite(replicates), replicates, np.nan),
            fit.influence[: units.num_episodes],
            fit.diagnostics,
            fit.status,
            num_episodes,
            state,
            units.labels,
            {name: c for name, c in checks.items() if not (is_grouped and name == "repeat_users")},
            selection,
        )
        for (fit, checks), replicates, selection in zip(fits, values.T, selections, strict=True)
    )
    return [shift_result(result, shift) for result in results]


@dataclasses.dataclass
class _BootstrapRun:
    config: BootstrapConfig
    requests: Sequence[ModelWithPolicies]
    prepared: list[PreparedModel]
    task: Task
    status: StatusCode
    state: ResamplingState
    is_eager: bool

    def compute_replicates(self) -> tuple[Float[Array, "B P"], list[CheckedFit]]:
        """Compute the estimates and the replicates, after any revision of the models."""
        is_distributed = self.is_eager and is_multi_host()
        indices = get_host_shard(self.config.indices) if is_distributed else self.config.indices
        # The estimates use one core, both to compile and to run, so a first block overlaps them.
        is_overlapped = self.is_eager and not is_distributed and self.config.resampling.is_traceable
        is_overlapped &= all(model.estimators[0].compiled for model in self.prepared)
        fits: list[CheckedFit] = []
        with contextlib.ExitStack() as stack:
            stream = stack.enter_context(contextlib.closing(self._solve_blocks(indices, fits)))
            with run_in_background(self._fit_models, is_overlapped) as get_fits:
                blocks = [next(stream)] if is_overlapped else []
                is_revised, fits[:] = self._revise_models(get_fits())
            if is_revised:
                stream.close()
                stream = stack.enter_context(contextlib.closing(self._solve_blocks(indices, fits)))
                blocks = []
            if is_distributed:
                require_same_on_all_hosts(
                    key=self.state.key,
                    log=self.state.num_units,
                    estimate=[fit.value for fit, _ in fits],
                    count=len(self.config.indices),
                )
            is_shown = self.config.progress and self.is_eager
            bar = stack.enter_context(
                create_progress_bar(len(indices), " refits", is_shown, leave=False)
            )
            bar.update(sum(map(len, blocks)))
            for block in stream:
                blocks.append(block)
                bar.update(len(block))
        values = concatenate_results(blocks)
        if is_distributed:
            shards = all_gather_hosts({"values": values})
            values = concatenate_results(shards)["values"][: len(self.config.indices)]
        return values, fits

    def _fit_models(self) -> list[list[CheckedFit]]:
        return [model.fit_all(self.task, self.status) for model in self.prepared]

    def _revise_models(self, fits: list[list[CheckedFit]]) -> tuple[bool, list[CheckedFit]]:
        """Replace the models that failed a check. Return whether any did, and all the fits."""
        arguments = zip(self.requests, self.prepared, fits, strict=True)
        options = self.task, self.status, self.config.keeps_pooling
        revisions = [revise_model(*model, *options) for model in arguments]
        previous, self.prepared = self.prepared, [model for model, _ in revisions]
        is_revised = any(map(operator.is_not, previous, self.prepared))
        return is_revised, [fit for _, model_fits in revisions for fit in model_fits]

    def _solve_blocks(
        self, indices: range, fits: list[CheckedFit]
    ) -> Generator[Float[Array, "B P"]]:
        """Yield consecutive blocks of replicates. Only those of a subset read the `fits`."""
        estimators = [model.estimators for model in self.prepared]
        for group in self.config.resampling.plan_replicates(self.state, self.task, indices):
            arguments = (
                group.draw_weights,
                len(group.task.weights),
                group.indices,
                self.config.batch_size,
            )
            if (rows := group.subset_rows) is None:
                yield from solve_replicates(estimators, *arguments)
                continue
            estimators = [
                prepare_model(
                    model.selection, [p.select(rows) for p in policies], group.task
                ).estimators
                for model, (_, policies) in zip(self.prepared, self.requests, strict=True)
            ]
            values = concatenate_results(solve_replicates(estimators, *arguments))
            errors = (values[1:] - values[:1])[group.output]
            yield np.array([fit.value for fit, _ in fits]) + errors
