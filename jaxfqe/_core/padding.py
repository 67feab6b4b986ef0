"""Padded sizes, which let logs of similar sizes share compiled programs.

They are pure functions of the size. They affect rounding only, never which values are computed.
"""

from __future__ import annotations

_MANTISSAS = (8, 10, 13, 16)  # in eighths; they fit 100, 1,000, 5,000 and 10,000 within 4%
_MIN_EPISODES = 128
_MAX_COARSE_EPISODES = 1024


def get_padded_size(size: int, min_size: int = 8) -> int:
    """Round `size` up to one of three sizes per doubling, which adds less than 30%."""
    size = max(int(size), min_size, 1)
    unit = 1 << max(size.bit_length() - 4, 0)
    return next(mantissa * unit for mantissa in _MANTISSAS if mantissa * unit >= size)


def get_power_of_two(size: int, min_size: int = 1) -> int:
    """Round `size` up to a power of two, for an axis whose padding costs little."""
    return 1 << (max(int(size), min_size, 1) - 1).bit_length()


def get_padded_episode_count(num_episodes: int) -> int:
    """Return the length of the episode weights. Small logs, which are fast, share few lengths."""
    if num_episodes <= _MAX_COARSE_EPISODES:
        return get_power_of_two(num_episodes, _MIN_EPISODES)
    return get_padded_size(num_episodes)
