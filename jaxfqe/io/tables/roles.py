"""Assignment of columns to roles, by the options or by conventional names."""

from __future__ import annotations

import re

from jaxfqe._core.formatting import format_list
from jaxfqe.io.layout import ROLES, Layout, as_names, normalize_name
from jaxfqe.io.tables.raw_table import RawTable

type Roles = dict[str, list[str]]  # the column names of each role; may be empty


def _add_id_suffixes(nouns: str) -> str:
    return " ".join(noun + end for noun in nouns.split() for end in ("", "_id", "id", "_idx"))


_STEP_NAMES = "step t timestep time_step step_id step_index step_number stage bloc"
_DONE_NAMES = ("done dones is_done", "end is_last last")
# Groups of names in descending priority. Two columns from one group are ambiguous.
_CONVENTIONAL_NAMES = {
    "episode": (
        _add_id_suffixes("episode episodes eps ep trajectory traj rollout") + " episode_index",
        _add_id_suffixes("session icustay stay admission game"),
        _add_id_suffixes(
            "patient subject user customer client student participant player person machine unit"
        ),
        "id",
    ),
    "time": (
        _STEP_NAMES,
        "time timestamp datetime charttime",
        "date",
        "day",
        "week",
        "visit",
        "round",
    ),
    "observation": ("observation observations obs state states state_id", "s context"),
    "action": ("action actions action_id", "a act treatment arm decision", "item_id"),
    "reward": ("reward rewards", "r rew outcome click payoff"),
    "next_observation": (),  # derived from the names of the observation
    "terminated": (
        "terminated terminateds terminal terminals termination terminations is_terminal",
        *_DONE_NAMES,
    ),
    "truncated": (
        "truncated truncateds truncation truncations timeout timeouts time_out cut_off censored",
    ),
    "propensity": (
        "propensity propensities propensity_score pscore action_prob action_probability "
        "behavior_prob behaviour_prob logging_prob",
    ),
}
_SINGLE_COLUMN_ROLES = ("time", "reward", "terminated", "truncated", "propensity")
_NEXT_NAME_PATTERN = r"^(?:next|new)_?(.+)|(.+?)_?(?:next|prime|tp1)$|(.+)_next(_.+)"


def get_conventional_names(role: str) -> list[str]:
    return " ".join(_CONVENTIONAL_NAMES[role]).split()


def is_step_index_name(name: str) -> bool:
    """Return whether a time column counts the steps of each episode, rather than global time."""
    return normalize_name(name) in _STEP_NAMES.split()


def is_done_name(name: str) -> bool:
    """Return whether a flag of this name conventionally includes truncations."""
    return normalize_name(name) in " ".join(_DONE_NAMES).split()


def is_censoring_name(name: str) -> bool:
    """Return whether a flag marks lost follow-up, unlike a time limit that ends every episode."""
    return "censor" in normalize_name(name)


def get_expected_names(layout: Layout) -> list[str]:
    """Return the names by which to locate a header."""
    return [
        name
        for role in ROLES
        for name in as_names(getattr(layout, role)) or get_conventional_names(role)
    ]


def assign_roles(table: RawTable, layout: Layout) -> Roles:
    """Resolve the columns that `layout` selects, and detect those of the other roles."""
    roles = {role: table.resolve_names(as_names(getattr(layout, role)), role) for role in ROLES}
    for role in ROLES:
        if getattr(layout, role) is None:
            unused_names = get_unused_names(table, roles)
            if role == "next_observation":
                roles[role] = find_next_columns(roles["observation"], unused_names)
            else:
                roles[role] = detect_columns(role, unused_names)
        if role in _SINGLE_COLUMN_ROLES and len(roles[role]) > 1:
            raise ValueError(f"`{role}` selects {format_list(roles[role])}, but takes one column.")
    for role in ("action", "reward"):
        if not roles[role]:
            raise make_missing_role_error(table, role)
    column_count, next_count = len(roles["observation"]), len(roles["next_observation"])
    if next_count not in (0, column_count):
        raise ValueError(
            f"`observation` selects {column_count} columns and `next_observation` {next_count}, "
            "but the counts must be equal."
        )
    return roles


def get_unused_names(table: RawTable, roles: Roles) -> list[str]:
    assigned_names = {name for names in roles.values() for name in names}
    return [name for name in table.names if normalize_name(name) and name not in assigned_names]


def make_missing_role_error(table: RawTable, role: str) -> ValueError:
    remedy = f"Select it with `{role}`"
    if role == "observation":
        remedy += ", or pass `observation=False` if there is none"
    if not table.has_header:
        remedy = "The file has no header, so list its columns in `names`"
    return ValueError(
        f"cannot identify the {role} column among {format_list(table.names, max_length=30)}. "
        f"{remedy}."
    )


def detect_columns(role: str, names: list[str]) -> list[str]:
    """Return the column with a conventional name for `role`, or components such as obs_0, obs_1."""
    for rank, group in enumerate(_CONVENTIONAL_NAMES[role]):
        matches = [name for name in names if normalize_name(name) in group.split()]
        if len(matches) > 1:
            raise ValueError(
                f"{format_list(matches)} could each be the {role}. Select one with `{role}`."
            )
        if not matches and role in ("observation", "action"):
            suffix = r"_?\d+|_.+" if (role, rank) == ("observation", 0) else r"_?\d+"
            pattern = re.compile(rf"({group.replace(' ', '|')})({suffix})")
            matches = _sort_by_suffix(
                [n for n in names if pattern.fullmatch(normalize_name(n)) and not _get_base_name(n)]
            )
        if matches:
            return matches
    return []


def _sort_by_suffix(names: list[str]) -> list[str]:
    """Sort vector components numerically, because lexical order puts obs_10 before obs_2."""
    indices = {
        name: int(match[0]) for name in names if (match := re.search(r"\d+$", normalize_name(name)))
    }
    return sorted(names, key=indices.__getitem__) if len(indices) == len(names) else names


def _get_base_name(name: str) -> str | None:
    """Return "state" for a name such as "next_state", and None for other names."""
    match = re.match(_NEXT_NAME_PATTERN, normalize_name(name))
    return "".join(filter(None, match.groups())) if match else None


def find_next_columns(names: list[str], candidates: list[str]) -> list[str]:
    """Return the `candidates` with the next values of all `names`, or [] if any is absent."""
    by_base_name = {base: name for name in candidates if (base := _get_base_name(name))}
    matches = [by_base_name.get(normalize_name(name)) for name in names]
    synonyms = get_conventional_names("observation")
    if matches == [None] and normalize_name(names[0]) in synonyms:
        matches = [next((by_base_name[name] for name in synonyms if name in by_base_name), None)]
    return [name for name in matches if name] if all(matches) else []


def format_roles(roles: Roles) -> str:
    assignments = [
        f"{role.replace('_', ' ')} {format_list(names, max_length=4)}"
        for role, names in roles.items()
        if names
    ]
    return f"Columns: {'; '.join(assignments)}."
