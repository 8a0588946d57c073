"""Checks contenders' outputs, then times them in turn."""

import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

Array = Any  # a NumPy array

CPUS = sorted(os.sched_getaffinity(0))
THREADS = len(CPUS)
BURST_SECONDS = 0.1
# Past this a call is too slow to spend rounds on a contender that cannot matter.
SLOW_SECONDS = 1.0


@dataclass
class Contender:
    """One way to do the work. Those that share a name are settings of one runtime."""

    name: str
    run: Callable[[Array], Array]
    max_error: float


@dataclass
class Outcome:
    """By contender's name: the median time of its best setting, and its relative L2 error."""

    seconds: dict[str, float] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    timed_once: set[str] = field(default_factory=set)

    def speedup(self, name: str, peers: Sequence[str]) -> float:
        return min(self.seconds[peer] for peer in peers) / self.seconds[name]


def relative_error(values: Array, reference: Array) -> float:
    wide = np.asarray(reference, dtype=np.float64)
    return float(np.sqrt(np.square(values - wide).sum() / np.square(wide).sum()))


def foreign_cpu_seconds() -> float:
    """The time that our CPUs have worked so far, less that of this process and its children."""
    ticks = 0
    for line in Path("/proc/stat").read_text().splitlines():
        name, *counts = line.split()
        if name in {f"cpu{index}" for index in CPUS}:
            ticks += sum(map(int, counts[:3]))
    return ticks / os.sysconf("SC_CLK_TCK") - sum(os.times()[:4])


def wait_for_idle_threads() -> None:
    """Thread pools spin for a while after their work, on the cores that the next one needs."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.001:
            return


def set_affinities(own: Sequence[int], others: Sequence[int]) -> None:
    for thread in map(int, os.listdir("/proc/self/task")):
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread, own if thread == os.getpid() else others)


@contextmanager
def threads_apart() -> Iterator[None]:
    """Keeps this process's pools off the caller's CPU.

    Linux may wake a worker there and leave it, and a pool that spins at a barrier then runs many
    times slower.
    """
    set_affinities(CPUS[:1], CPUS[1:] or CPUS)
    try:
        yield
    finally:
        set_affinities(CPUS, CPUS)


def burst(call: Callable[[], object]) -> list[float]:
    """Times calls back to back. Of several, the first only wakes the threads."""
    wait_for_idle_threads()
    times: list[float] = []
    with threads_apart():
        while sum(times) < BURST_SECONDS:
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
    return times[1:] or times


def interleave(calls: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    """Each call's median over the rounds. The order turns from round to round."""
    medians: list[list[float]] = [[] for _ in calls]
    for turn in range(rounds):
        for place in range(len(calls)):
            index = (place + turn) % len(calls)
            medians[index].append(statistics.median(burst(calls[index])))
    return [statistics.median(times) for times in medians]


def compare(
    contenders: Sequence[Contender],
    inputs: Array,
    rounds: int,
    probes: dict[str, Callable[[], object]] | None = None,
) -> Outcome:
    """The first contender is the reference. `probes` have no output, and share the rounds."""
    outcome = Outcome()
    first_times = []
    reference = None
    for contender in contenders:
        wait_for_idle_threads()
        with threads_apart():
            start = time.perf_counter()
            output = contender.run(inputs)
            first_times.append(time.perf_counter() - start)
        reference = output if reference is None else reference
        error = relative_error(output, reference)
        if not error <= contender.max_error:
            raise RuntimeError(f"{contender.name} is off by {error:.2e}, not {contender.max_error}")
        outcome.errors[contender.name] = max(error, outcome.errors.get(contender.name, 0.0))

    calls = list((probes or {}).items())
    for contender, seconds in zip(contenders, first_times, strict=True):
        name = contender.name
        best = min(t for c, t in zip(contenders, first_times, strict=True) if c.name == name)
        if seconds > SLOW_SECONDS and seconds > best:
            continue
        if seconds > SLOW_SECONDS and seconds > 3 * statistics.median(first_times):
            outcome.seconds[name] = seconds
            outcome.timed_once.add(name)
        else:
            calls.append((name, partial(contender.run, inputs)))
    if min(first_times) > SLOW_SECONDS:
        rounds = min(rounds, 3)
    medians = interleave([call for _, call in calls], rounds)
    for (name, _), seconds in zip(calls, medians, strict=True):
        outcome.seconds[name] = min(seconds, outcome.seconds.get(name, seconds))
    return outcome
