"""ICU-Sepsis (Choudhary, Gupta and Thomas, 2024), an MDP estimated from intensive-care records."""

from __future__ import annotations

import importlib.util
import pathlib

import numpy as np
from jaxtyping import Float

from jaxfqe.envs.finite import FiniteMDP

_NUM_PATIENT_STATES = 713  # death, survival and an absorbing state follow


def icu_sepsis() -> tuple[FiniteMDP, Float[np.ndarray, "716 25"]]:
    """Load ICU-Sepsis from the data files of the `icu-sepsis` package.

    Returns:
        The MDP, in which survival has reward 1, and the clinicians' policy [716, 25].

    Raises:
        ModuleNotFoundError: If the package is not installed.
    """
    spec = importlib.util.find_spec("icu_sepsis")  # importing it would load the old `gym`
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(
            "icu_sepsis() reads the `icu-sepsis` package. Run `pip install --no-deps icu-sepsis`."
        )
    with np.load(pathlib.Path(spec.origin).parent / "envs/assets/dynamics.npz") as arrays:
        initial, policy = arrays["d_0"], arrays["expert_policy"]
        is_terminal = np.arange(len(initial)) >= _NUM_PATIENT_STATES
        mdp = FiniteMDP.from_arrays(arrays["tx_mat"], arrays["r_mat"], initial, is_terminal)
    policy[is_terminal] = 1 / mdp.num_actions  # the package leaves these rows at 0
    return mdp, policy
