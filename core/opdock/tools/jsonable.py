"""Reports as strict JSON."""

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np


def to_json(report: Any) -> str:
    """JSON has no NaN or infinity, so those become the strings "NaN", "Infinity" and "-Infinity"."""
    return json.dumps(_plain(report), allow_nan=False)


def _plain(item: Any) -> Any:
    if isinstance(item, float):
        return item if math.isfinite(item) else json.dumps(item)
    if item is None or isinstance(item, int | str):
        return item
    if isinstance(item, np.ndarray | np.generic):
        return _plain(item.tolist())
    if isinstance(item, list | tuple):
        return [_plain(part) for part in item]
    if isinstance(item, Mapping):
        return {str(key): _plain(value) for key, value in item.items()}
    if dataclasses.is_dataclass(item):
        return {field.name: _plain(getattr(item, field.name)) for field in dataclasses.fields(item) if field.repr}
    return str(item)
