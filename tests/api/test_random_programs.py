"""Random operators on random views, spread over streams or captured, against the same program in NumPy."""

import contextlib
import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opdock
from opdock import ops

ROWS = [np.s_[0], np.s_[1], np.s_[3, ::-1], np.s_[:, 0], np.s_[:, 2]]
FUNCTIONS = [(ops.add, np.add), (ops.sub, np.subtract)]


def step(rng, tensors, arrays, stream):
    """A step may be refused, but only for an overlap or by a capture, and must then leave no trace."""
    ours, theirs = rng.choice(FUNCTIONS)
    picks = [(rng.randrange(len(tensors)), rng.choice(ROWS)) for _ in range(3)]
    (a, b, out), (x, y, target) = ([pool[n][index] for n, index in picks] for pool in (tensors, arrays))
    if rng.random() < 0.3:
        a, x = ours(a, 1, stream=stream), theirs(x, 1)
    try:
        ours(a, b, out=out, stream=stream)
    except opdock.InputError:
        assert np.shares_memory(target, x) or np.shares_memory(target, y)
    else:
        target[...] = theirs(x, y)


def pools(backend):
    arrays = [np.arange(16, dtype=np.int32).reshape(4, 4) * factor for factor in (1, 17, -5)]
    return [opdock.tensor(array, backend=backend) for array in arrays], arrays


@pytest.mark.parametrize("seed", range(3))
def test_streams_keep_the_programs_order(backend, seed):
    rng, (tensors, arrays) = random.Random(seed), pools(backend)
    streams = [None, *(opdock.Stream(backend) for _ in range(3))]
    for _ in range(150):
        step(rng, tensors, arrays, rng.choice(streams))
    for tensor, array in zip(tensors, arrays, strict=True):
        assert_array_equal(tensor, array)


def test_a_capture_is_right_or_refused(backend):
    replayed = 0
    for seed in range(40):
        rng, (tensors, arrays), stream = random.Random(seed), pools(backend), opdock.Stream(backend)
        with contextlib.suppress(opdock.Error):
            with stream.capture() as captured:
                for _ in range(2):
                    step(rng, tensors, arrays, stream)
            captured.replay(stream)
            replayed += 1
            for tensor, array in zip(tensors, arrays, strict=True):
                assert_array_equal(tensor, array)
    assert replayed >= 10
