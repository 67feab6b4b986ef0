"""Wide tables, with one row per episode and columns such as dose_1, dose_2 and outcome."""

from __future__ import annotations

import collections
import dataclasses
import functools
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Int

from jaxfqe._core.formatting import format_list
from jaxfqe.io.layout import ROLES, Layout, as_names, normalize_name
from jaxfqe.io.tables.parsing import MISSING_PATTERN, match_cells
from jaxfqe.io.tables.raw_table import ColumnLoader, RawTable
from jaxfqe.io.tables.roles import assign_roles, detect_columns, get_conventional_names

_STAGED_NAME = re.compile(r"(.*?)(?:(?:^|_)(?:t|stage|step|week|day|visit|wave)_?|_?)(\d+)(\D*)")

type _StagedNames = dict[str, dict[int, str]]  # column names by stem and stage


def melt_wide_table(table: RawTable, layout: Layout) -> tuple[RawTable, Layout]:
    """Convert a wide table to one row per stage, with its layout. Other tables are unchanged."""
    if layout.wide is False:
        return table, layout
    staged_names = _group_by_stem(table, layout)
    if not layout.wide and not _is_wide(table, staged_names, layout):
        return table, layout
    if not staged_names:
        raise ValueError("`wide` is set, but no column name has a stage, as in 'dose_1'. Omit it.")
    used_stems = _find_used_stems(table, staged_names, layout)
    stage_set = {stage for stem in used_stems for stage in staged_names[stem]}
    stages = np.array(sorted(stage_set))
    # A number in the name of an unused column, such as week12pain, need not be a stage.
    staged_names = {stem: names for stem, names in staged_names.items() if stage_set >= set(names)}

    @functools.cache
    def stack_column(stem: str) -> pa.Array:
        return _stack_stages(table, staged_names[stem], stages)

    # All cells are blank at a stage that an episode did not reach.
    is_blank = np.all([_is_blank(stack_column(stem)) for stem in used_stems], axis=0)
    indices = np.flatnonzero(~is_blank)
    stage_indices, rows = np.divmod(indices, table.row_count)
    if blank_rows := np.setdiff1d(np.arange(table.row_count), rows).tolist():
        raise ValueError(
            f"row {table.row_numbers[blank_rows[0]]} has no value at any stage. Delete it."
        )
    order = np.argsort(rows, kind="stable")
    indices, row_stages, rows = indices[order], stages[stage_indices[order]], rows[order]

    def melt_column(stem: str) -> pa.Array:
        return stack_column(stem).take(indices)

    def repeat_column(name: str) -> pa.Array:
        return table.load_column(name).cells.take(rows)

    varying_names = {name for names in staged_names.values() for name in names.values()}
    constant_names = [name for name in table.names if name not in varying_names]
    loaders: list[ColumnLoader] = [
        *((stem, functools.partial(melt_column, stem)) for stem in staged_names),
        *((name, functools.partial(repeat_column, name)) for name in constant_names),
        ("(stage)", lambda: pa.array(row_stages)),
    ]
    row_numbers = table.row_numbers[rows]
    episode = layout.episode or detect_columns("episode", constant_names)
    if not episode:
        episode = "(row)"
        loaders.append((episode, lambda: pa.array(row_numbers)))
    note = f"The table is wide: each row is an episode of up to {len(stages)} stages."
    long_table = RawTable(
        loaders,
        row_numbers,
        table.decimal,
        (*table.notes, note),
        row_stages,
        frozenset(constant_names),
    )
    return long_table, dataclasses.replace(layout, episode=episode, time="(stage)", wide=True)


def _group_by_stem(table: RawTable, layout: Layout) -> _StagedNames:
    """Group the names that have a stage number, except those that `layout` selects in full."""
    selected_names = {
        name
        for role in ROLES
        for pattern in as_names(getattr(layout, role))
        for name in table.match_names(pattern)
    }
    staged_names: _StagedNames = collections.defaultdict(dict)
    for name in table.names:
        match = _STAGED_NAME.fullmatch(normalize_name(name))
        if match and name not in selected_names and (stem := normalize_name(match[1] + match[3])):
            staged_names[stem][int(match[2])] = name
    return {stem: names for stem, names in staged_names.items() if stem != "column"}


def _find_used_stems(table: RawTable, staged_names: _StagedNames, layout: Layout) -> list[str]:
    """Return the stems that have a role in the long table, or all of them if none has."""
    varying_names = {name for names in staged_names.values() for name in names.values()}
    loaders = [(stem, list) for stem in staged_names]
    header = dataclasses.replace(
        table, loaders=[*loaders, *(pair for pair in table.loaders if pair[0] not in varying_names)]
    )
    roles = assign_roles(header, dataclasses.replace(layout, time=False))
    used_names = {name for names in roles.values() for name in names}
    return [stem for stem in staged_names if stem in used_names] or list(staged_names)


def _is_wide(table: RawTable, staged_names: _StagedNames, layout: Layout) -> bool:
    def get_staged_names(role: str) -> list[str]:
        """Return the staged columns of `role`, unless it also has a column without a stage."""
        stems = list(map(normalize_name, as_names(getattr(layout, role))))
        stems = stems or get_conventional_names(role)
        if any(normalize_name(name) in stems for name in table.names):
            return []
        return next((list(staged_names[s].values()) for s in stems if s in staged_names), [])

    action_names = get_staged_names("action")
    if len(get_staged_names("reward")) > 1 and action_names:
        return True
    is_long = any(
        getattr(layout, role) or detect_columns(role, table.names)
        for role in ("time", "terminated")
    )
    if len(action_names) < 2 or is_long or _has_repeated_ids(table, layout):
        return False
    if layout.action:
        return True
    raise ValueError(
        f"{format_list(action_names, max_length=3)} may be the stages of an episode or the "
        "components of one action. Pass `wide=True` or `wide=False`."
    )


def _has_repeated_ids(table: RawTable, layout: Layout) -> bool:
    names = table.resolve_names(as_names(layout.episode), "episode")
    names = names or detect_columns("episode", table.names)
    cells = table.load_column(names[0]).cells if names else []
    return isinstance(cells, pa.Array) and len(cells.unique()) < len(cells)


def _stack_stages(
    table: RawTable, names: dict[int, str], stages: Int[np.ndarray, " T"]
) -> pa.Array:
    """Concatenate the columns `names` in the order of `stages`, with nulls for absent stages."""
    columns = table.load_columns(list(names.values()))
    if any(column.is_nested for column in columns):
        raise ValueError(f"{format_list(names.values())} must have one value in each cell.")
    cells = {stage: column.cells for stage, column in zip(names, columns, strict=True)}
    data_types = {array.type for array in cells.values() if array.null_count < len(array)}
    data_type = data_types.pop() if len(data_types) == 1 else pa.large_string()
    nulls = pa.nulls(table.row_count, data_type)
    return pa.concat_arrays([cells.get(stage, nulls).cast(data_type) for stage in stages])


def _is_blank(cells: pa.Array) -> Bool[np.ndarray, " n"]:
    texts = cells.cast(pa.large_string()).fill_null("")
    return match_cells(pc.utf8_trim_whitespace(texts), MISSING_PATTERN)
