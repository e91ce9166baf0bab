"""An attention problem, and the search for the fastest of a peer's ways to solve it."""

import itertools
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Callable, Sequence

import numpy as np

TRIAL_ROUNDS = 4
# A setting that takes this many times as long as the best one gets no further trial.
HOPELESS = 1.5
# A peer that needs longer than this for a layer is sampled one layer at a time.
SLOW_SECONDS = 0.05


class Problem:
    """What bench/support/attention.ts wrote. Row r holds the first lengths[r] tokens."""

    def __init__(self, directory, kvHeads, queryHeads, headDim, valueDim, queries, lengths, layers):
        self.directory = Path(directory)
        self.kv_heads, self.query_heads = kvHeads, queryHeads
        self.head_dim, self.value_dim = headDim, valueDim
        self.query_count, self.lengths, self.layers = queries, lengths, layers
        self.scale = headDim**-0.5
        # In MLA, the values are the leading part of the keys.
        self.is_latent = valueDim != headDim
        self.keys = self._read("keys", -1, kvHeads, headDim)
        self.values = self._read("values", -1, kvHeads, valueDim)
        self.queries = self._read("queries", len(lengths), queries, queryHeads, headDim)

    def _read(self, name, *shape):
        return np.fromfile(self.directory / name, np.float32).reshape(shape)


@dataclass
class Setting:
    name: str
    # Attends over these layers, and returns when the results are there.
    run: Callable[[Sequence[int]], None]
    # The result of layer 0: [rows, queries, query heads, value size].
    output: Callable[[], np.ndarray]


def seconds(work, *arguments):
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def fastest(problem, settings):
    """Trials go round the layers, so that none finds its keys in the processor's cache."""
    layer = itertools.cycle(range(problem.layers))
    trials = [(float("inf"), setting) for setting in settings]
    for round_ in range(TRIAL_ROUNDS):
        if len(trials) == 1:
            break
        trials = [(min(best, seconds(each.run, [next(layer)])), each) for best, each in trials]
        trials.sort(key=lambda trial: trial[0])
        # A first run pays for page faults, so it rules nothing out.
        if round_ > 0:
            trials = [trial for trial in trials if trial[0] <= trials[0][0] * HOPELESS]
    return trials[0][1]


def job_of(problem, settings):
    """The job of the fastest setting, whose output it leaves beside the inputs."""
    if not settings:
        return None
    winner = fastest(problem, settings)
    winner.run([0])
    winner.output().astype(np.float32).tofile(problem.directory / "output")
    is_slow = seconds(winner.run, [0]) > SLOW_SECONDS
    layer = itertools.cycle(range(problem.layers))

    def seconds_per_layer():
        layers = [next(layer)] if is_slow else range(problem.layers)
        return seconds(winner.run, layers) / len(layers)

    return {"setting": lambda: winner.name, "run": seconds_per_layer}
