"""Timing contenders side by side: a process each, taking turns, so that drift hits all alike."""

import multiprocessing
import resource
import statistics
from typing import NamedTuple


class Result(NamedTuple):
    rate: float
    peak_megabytes: float
    facts: dict


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def _serve(contender, pipe):
    """A contender is a generator: it yields after its imports, then facts, then rate after rate."""
    laps = contender()
    next(laps)
    after_imports = peak_megabytes()
    pipe.send(next(laps))
    while pipe.recv():
        pipe.send(next(laps))
    pipe.send(peak_megabytes() - after_imports)


def race(contenders, laps=3):
    """Each contender's median rate, and its peak memory beyond that of its imports."""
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
        results[name] = Result(statistics.median(rates[name]), pipe.recv(), facts[name])
    for process in processes:
        process.join()
    return results
