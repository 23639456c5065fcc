"""Prints a model's file size, its arena, and the memory that loading and running it adds to a new process, in MiB."""

import gc
import sys

import psutil

import models
import opdock

if __name__ == "__main__":
    name = sys.argv[1]
    file, feeds = models.path(name), models.feeds(name)
    opdock.load(models.path("tiny"), backend="cpu")  # for its imports
    before = psutil.Process().memory_info().rss
    model = opdock.load(file, backend="cpu")
    model.run(feeds)
    gc.collect()
    added = psutil.Process().memory_info().rss - before
    runner, inputs = model.prepare(feeds)
    arena = sum(launch.workspace_size for launch in runner.bind(inputs)[1].launches)
    print(*(round(nbytes / 2**20) for nbytes in (file.stat().st_size, arena, added)))
