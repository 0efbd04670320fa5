"""Timing a function or a command."""

import os
import statistics
import subprocess
import sys
import time

import jax
import psutil


def median_seconds(function, *arguments, rounds=3):
    """After two calls that compile and warm up."""
    timings = []
    for _ in range(rounds + 2):
        start = time.perf_counter()
        jax.block_until_ready(function(*arguments))
        timings.append(time.perf_counter() - start)
    return statistics.median(timings[2:])


def command(*arguments, **variables):
    """The seconds and the peak gigabytes of `python ARGUMENTS`."""
    start = time.perf_counter()
    process = psutil.Popen(
        [sys.executable, *map(str, arguments)], env=os.environ | variables, stdout=subprocess.DEVNULL
    )
    peak = 0
    while process.poll() is None:  # sampled, because the system's own peak starts at the parent's
        peak = max(peak, process.memory_info().rss)
        time.sleep(0.01)
    assert process.returncode == 0, arguments
    return time.perf_counter() - start, peak / 1e9


def spnet(*arguments, **variables):
    return command("-m", "spnet_jax", *arguments, **variables)


def report(label, seconds, gigabytes=None):
    print(f"{label:<66}{seconds:9.3f} s" + (f"{gigabytes:8.2f} GB" if gigabytes is not None else ""), flush=True)
