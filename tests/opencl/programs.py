"""Small models, and Python in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx


def model(text, **weights):
    parsed = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> graph_ {text}')
    parsed.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return parsed


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def python(*arguments, under=(), **environment):
    """Its output and its error output. A hang or a crash fails the test."""
    done = subprocess.run(
        [*under, sys.executable, *arguments],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        cwd=Path(__file__).parent,
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout, done.stderr
