"""Timing contenders side by side: a process each, taking turns, so that drift hits all alike."""

import multiprocessing
import os
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


class Result(NamedTuple):
    rates: tuple[float, ...]
    peak_megabytes: float
    facts: dict


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def rate_of(function, seconds):
    """Calls a second, over about that long."""
    start, calls = time.perf_counter(), 0
    while not calls or time.perf_counter() - start < seconds:
        function()
        calls += 1
    return calls / (time.perf_counter() - start)


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _serve(contender, pipe):
    """A contender is a generator: it yields after its imports, then facts, then lap rates."""
    laps = contender()
    next(laps)
    after_imports = peak_megabytes()
    pipe.send(next(laps))
    while pipe.recv():
        pipe.send(next(laps))
    pipe.send(peak_megabytes() - after_imports)


def race(contenders, laps=3):
    """Each contender's median rates, and its peak memory beyond that of its imports."""
    context, processes, pipes, facts = multiprocessing.get_context("spawn"), [], {}, {}
    for name, contender in contenders.items():
        pipes[name], theirs = context.Pipe()
        processes.append(context.Process(target=_serve, args=(contender, theirs), daemon=True))
        processes[-1].start()
        theirs.close()
        facts[name] = pipes[name].recv()
    rates = {name: [] for name in contenders}
    for _ in range(laps):
        for name, pipe in pipes.items():
            pipe.send(True)
            rates[name].append(pipe.recv())
    results = {}
    for name, pipe in pipes.items():
        pipe.send(False)
        medians = tuple(map(statistics.median, zip(*rates[name], strict=True)))
        results[name] = Result(medians, pipe.recv(), facts[name])
    for process in processes:
        process.join()
    return results
