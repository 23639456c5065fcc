"""Interleaved timing, for machines whose speed drifts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from opdock.tools import timing


@dataclass(frozen=True)
class Ratio:
    """The median over rounds, and half the interquartile range."""

    median: float
    spread: float

    def __str__(self) -> str:
        return f"{self.median:.2f} ± {self.spread:.2f}"


def interleave(
    contenders: Mapping[str, Callable[[], object]], rounds: int = 9, seconds: float = 0.2
) -> dict[str, np.ndarray]:
    """Each contender's seconds per call in each round. In a round, each is called for about `seconds`."""
    timed = timing.interleave(contenders, rounds, seconds)
    return {name: np.array([np.median(calls) for calls in samples]) for name, samples in timed.items()}


def speedup(ours: np.ndarray, *peers: np.ndarray) -> Ratio:
    """How many times as fast as the fastest of the peers."""
    low, median, high = np.percentile(min(peers, key=np.median) / ours, [25, 50, 75])
    return Ratio(median, (high - low) / 2)


def relative_error(result: np.ndarray, expected: np.ndarray) -> float:
    expected = np.asarray(expected, np.float64)
    return float(np.linalg.norm(np.asarray(result, np.float64) - expected) / np.linalg.norm(expected))
