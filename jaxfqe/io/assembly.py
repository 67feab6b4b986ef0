"""Assembly of rows into `Episodes`, with notes on the excluded steps and on the episode ends.

Notes describe concrete data only, so the readers' branches on tracing are all in this module.
"""

from __future__ import annotations

import dataclasses

import numpy as np
from jaxtyping import Bool, Int, Shaped

from jaxfqe._core.arrays import namespace
from jaxfqe._core.compat import is_concrete
from jaxfqe._core.formatting import format_count
from jaxfqe._core.indexing import cumulative_max
from jaxfqe._core.tracing import is_known_true
from jaxfqe._core.typing import Array, PyTree
from jaxfqe.episodes import Episodes
from jaxfqe.labels import Labels

type Notes = tuple[str, ...]


def select_transitions(
    *,
    is_start: Bool[Array, " N"],
    terminated: Bool[Array, " N"],
    has_next: Bool[Array, " N"],
    is_step: Bool[Array, " N"] | None = None,
    num_empty_episodes: int = 0,
) -> tuple[Bool[Array, " N"], Notes]:
    """Return the mask of the steps that are complete transitions, and notes on the other steps.

    A nonterminal step without a next observation has no regression target.

    Args:
        is_start: True on the first step of each episode.
        terminated: True on terminal steps.
        has_next: Whether the source contains the next observation.
        is_step: False on rows that are padding or resets.
        num_empty_episodes: Number of the source's episodes that have no step.
    """
    is_selected = terminated | has_next
    is_excluded = ~is_selected
    if is_step is not None:
        is_selected, is_excluded = is_selected & is_step, is_excluded & is_step
    if not is_concrete(is_excluded, is_start):
        return is_selected, ()
    notes = []
    if num_excluded := np.count_nonzero(is_excluded):
        if not is_selected.any():
            raise ValueError(
                "every episode is truncated after one step, and none has a next observation. "
                'Supply `next_observation`, or pass `ends="terminated"` if a table\'s episodes '
                "terminated."
            )
        notes.append(
            f"The last step of {format_count(num_excluded, 'truncated episode')} is used only as "
            "a next observation, because the source lacks the result of its action."
        )
    num_empty_episodes += int(np.count_nonzero(is_excluded & is_start))
    return is_selected, (*notes, *get_empty_episode_notes(num_empty_episodes))


def get_empty_episode_notes(count: int) -> Notes:
    """Return the note on `count` episodes without a transition, if there are any."""
    return (f"Excluded {format_count(count, 'episode')} without a complete step.",) if count else ()


def assemble_episodes(
    columns: dict[str, PyTree],
    *,
    episode: Shaped[Array, " N"],
    labels: Labels,
    end_reason: str,
    valid: Bool[Array, " N"] | None = None,
    max_episodes: int | None = None,
) -> Episodes:
    """Call `Episodes.from_transitions`, and append a note that counts the episode ends.

    `end_reason` completes that note, as in "by `terminated`".
    """
    data = Episodes.from_transitions(
        episode=episode, valid=valid, max_episodes=max_episodes, labels=labels, **columns
    )
    if not is_concrete(data):
        return data
    num_terminated = np.count_nonzero(data.terminated)
    return append_note(
        data,
        f"Ends: {format_count(num_terminated, 'episode')} terminated and "
        f"{data.num_episodes - num_terminated:,} truncated, {end_reason}.",
    )


def append_note(data: Episodes, note: str) -> Episodes:
    """Return `data` with `note` at the end of `labels.notes`."""
    labels = dataclasses.replace(data.labels, notes=(*data.labels.notes, note))
    return dataclasses.replace(data, labels=labels)


def get_note_if_any(mask: Bool[Array, "..."] | np.bool, note: str) -> Notes:
    """Return `note` if `mask` is concrete and has a true entry."""
    return (note,) if is_known_true(mask.any()) else ()


def get_step_indices(is_start: Bool[Array, " N"]) -> Int[Array, " N"]:
    """Return the number of rows between each row and the start of its episode."""
    rows = np.arange(len(is_start), dtype=np.int32)
    return rows - cumulative_max(namespace(is_start).where(is_start, rows, 0))
