"""Paired rounds, and their report."""

import random
import statistics
import subprocess
import time

from gpuhook.base.programs import ENV


def timed(command, data=b""):
    began = time.perf_counter()
    result = subprocess.run(command, input=data, stdout=subprocess.DEVNULL, env=ENV)
    assert result.returncode == 0 or "doctor" in command  # no engine is set up here
    return (time.perf_counter() - began) * 1000


def interleave(calls, rounds):
    samples = {name: [] for name in calls}
    order, shuffler = list(calls), random.Random(0)
    for _ in range(rounds + 2):
        shuffler.shuffle(order)
        for name in order:
            samples[name].append(calls[name]())
    return {name: values[2:] for name, values in samples.items()}  # two rounds warm the caches


def report(title, samples, base):
    baseline = samples.pop(base) if base else None
    print(
        f"\n{title}: ms"
        + (f" added to {base} ({statistics.median(baseline):.1f} ms)" if base else "")
    )
    for name, values in samples.items():
        low, median, high = statistics.quantiles(
            [a - b for a, b in zip(values, baseline, strict=True)] if base else values
        )
        print(f"  {name:<46} {median:7.1f}  ({low:.1f} to {high:.1f})", flush=True)
