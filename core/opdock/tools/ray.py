"""Batch inference with Ray Data. Install `opdock[ray]`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import ray.data

from opdock.errors import InputError
from opdock.runtime.archive import load_arguments
from opdock.runtime.model import Model, load


class Predictor:
    """A class for `Dataset.map_batches`, made once in each worker from the arguments of `opdock.load`.

    Columns named as the model's inputs are fed to it. The result has its outputs, and the columns in `keep`, which are
    by default all that it does not read.
    """

    def __init__(self, source: Any, *options: Any, keep: Sequence[str] | None = None, **keywords: Any) -> None:
        source = ray.get(source) if isinstance(source, ray.ObjectRef) else source
        self.model = source if isinstance(source, Model) else load(source, *options, **keywords)
        self.keep = keep

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        feeds = {spec.name: batch[spec.name] for spec in self.model.inputs if spec.name in batch}
        kept = [name for name in batch if name not in feeds] if self.keep is None else self.keep
        results = self.model.run(feeds)
        rows = len(next(iter(batch.values())))
        for name in kept:
            if name not in batch or name in results:
                raise InputError(f"the column {name!r} cannot be kept: it is missing, or an output has its name")
        for name, result in results.items():
            if getattr(result, "shape", ())[:1] != (rows,):
                raise InputError(f"the output {name!r} does not have one row for each of the batch's {rows}")
        return {name: batch[name] for name in kept} | results


def predict(
    dataset: ray.data.Dataset,
    model: Model,
    *,
    workers: int,
    threads: int = 1,
    batch_size: int = 32,
    keep: Sequence[str] | None = None,
) -> ray.data.Dataset:
    """Runs the model on `workers` actors with `threads` CPUs each. It travels by value, once to each machine."""
    contents, backends, precision, _, overrides = load_arguments(model.source, model.targets)
    return dataset.map_batches(
        Predictor,
        fn_constructor_args=(ray.put(contents), backends, precision, threads, overrides),
        fn_constructor_kwargs={"keep": keep},
        compute=ray.data.ActorPoolStrategy(size=workers),
        num_cpus=threads,
        batch_size=batch_size,
    )
