"""Timing that stays fair on a machine whose speed drifts."""

import logging
import time
from collections.abc import Callable, Mapping

import numpy as np

from opdock.ir.dtypes import Array

_PAUSE = 0.15  # long enough for the last contender's idle threads to stop spinning

log = logging.getLogger("opdock")


def interleave(contenders: Mapping[str, Callable[[], object]], rounds: int, seconds: float) -> dict[str, list[Array]]:
    """For each contender and round, the time of each call. In a round, each is called for about `seconds`."""
    times: dict[str, list[Array]] = {name: [] for name in contenders}
    for index in range(rounds):
        for name, call in contenders.items():
            log.info("timing %s, round %d of %d", name, index + 1, rounds)
            time.sleep(min(_PAUSE, seconds))
            call()
            marks = [time.perf_counter()]
            while len(marks) < 2 or marks[-1] - marks[0] < seconds:
                call()
                marks.append(time.perf_counter())
            times[name].append(np.diff(marks))
    return times


def speedups(ours: list[Array], theirs: list[Array]) -> Array:
    """How many times as fast, in each round."""
    return np.array([np.median(other) / np.median(own) for own, other in zip(ours, theirs, strict=True)])
