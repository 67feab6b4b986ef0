"""d3rlpy's side of `benchmarks.neural`, which runs this file in d3rlpy's own environment.

Its arguments are a log as an .npz file, a number of steps, and a JSON file for the result.
"""

from __future__ import annotations

import json
import sys
import time
from pathlib import Path

import d3rlpy
import numpy as np
import torch


def main(log_path: str, num_steps: str, result_path: str) -> None:
    log = np.load(log_path)
    is_last = np.diff(log["episode"], append=-1) != 0
    dataset = d3rlpy.dataset.MDPDataset(
        log["observation"],
        log["action"],
        log["reward"],
        terminals=log["terminated"],
        timeouts=is_last & ~log["terminated"],
    )
    # d3rlpy evaluates one of its own algorithms. A table lookup is the cheapest substitute.
    target, actions = d3rlpy.algos.DQNConfig().create(), torch.as_tensor(log["actions"])
    target.build_with_dataset(dataset)
    target.impl.inner_predict_best_action = lambda observation: actions[observation.argmax(1)]

    d3rlpy.seed(0)
    model = d3rlpy.ope.DiscreteFQE(target, d3rlpy.ope.FQEConfig(gamma=float(log["discount"])))
    start_time = time.perf_counter()
    model.fit(
        dataset,
        n_steps=int(num_steps),
        n_steps_per_epoch=int(num_steps),
        show_progress=False,
        logger_adapter=d3rlpy.logging.NoopAdapterFactory(),
    )
    seconds = time.perf_counter() - start_time
    initial = log["observation"][:1]  # the initial state is fixed
    value = model.predict_value(initial, log["actions"][initial.argmax(1)]).item()
    result = {"version": d3rlpy.__version__, "value": value, "seconds": seconds}
    Path(result_path).write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
