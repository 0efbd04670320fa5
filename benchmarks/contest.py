"""Timing one case for every contender, each in a process of its own."""

import importlib
import multiprocessing
import os
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

import numpy as np

from benchmarks import cases

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the contenders share the GPU

# How far the contenders' results may differ: by dropout, bfloat16, near ties and random crops.
TOLERANCES = {"train_step": 0.03, "inference": 0.05, "multiscale_eval": 0.15, "input_pipeline": 0.1}
_contender = {}  # in a contender's process


def process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def call(function, *arguments):
    """Of `benchmarks`, by its dotted name, so that the parent imports neither JAX nor PyTorch."""
    module, _, name = function.rpartition(".")
    return getattr(importlib.import_module(f"benchmarks.{module}"), name)(*arguments)


def make_setting(folder, small=False):
    with process() as worker:
        setting = cases.Setting(folder, worker.submit(call, "peers.has_gpu").result())
        setting = setting.small() if small else setting
        worker.submit(call, "peers.write_weights", setting).result()
    return setting


def first_call(name, case, setting):
    """Prepares a contender in this process."""
    if name != "torch_as_released" and not setting.gpu:
        from spnet_jax.runtime import keep_freed_memory

        keep_freed_memory()  # as our commands do. It helps PyTorch too.
    function = f"pipelines.{name}" if case == "input_pipeline" else f"{name}.{case}"
    _contender.update(name=name, setting=setting, work=call(function, setting))
    return _time_once()


def _time_once():
    start = time.perf_counter()
    result = _contender["work"]()
    return time.perf_counter() - start, result


def _slowest_kernels():
    return call("kernels.slowest_kernels", _contender["work"], _contender["setting"].repeats)


def _peak_memory():
    on_host = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak = call(f"{_contender['name']}.device_memory") if _contender["setting"].gpu else on_host
    _contender.clear()  # ends a DataLoader's workers
    return peak


def _take_turns(contenders, case, rounds, warm_up, profile):
    details = {}
    with ExitStack() as stack:
        workers = {name: stack.enter_context(process()) for name in contenders}
        for name, (module, setting) in contenders.items():
            first, result = workers[name].submit(first_call, module, case, setting).result()
            details[name] = {"first_call": first, "result": result, "timings": [] if rounds else [first]}
            for _ in range(warm_up):
                workers[name].submit(_time_once).result()
        steps = setting.repeats if case in ("train_step", "inference") else 1
        for _ in range(rounds):
            for name, worker in workers.items():
                details[name]["timings"].append(worker.submit(_time_once).result()[0] / steps)
        if profile:
            details["ours"]["slowest_kernels"] = workers["ours"].submit(_slowest_kernels).result()
        for name, worker in workers.items():
            details[name]["peak_gb"] = worker.submit(_peak_memory).result() / 1e9
    return details


def measure(case, setting, rounds, with_compile, profile=False):
    """The released code runs apart from the others, since it needs as much memory as they do together."""
    rivals = {name: (name, setting) for name in ("ours", "torch_tuned")}
    if with_compile and case != "input_pipeline":
        rivals["torch_compiled"] = "torch_tuned", setting._replace(compile=True)
    long = case == "multiscale_eval"  # which calls its model many times, and so needs no more warming up
    released = {"torch_as_released": ("torch_as_released", setting)}
    details = _take_turns(released, case, 0 if long else min(rounds, 2), warm_up=0, profile=False)
    details |= _take_turns(rivals, case, rounds, warm_up=0 if long else 2, profile=profile)

    expected = np.array(details["torch_as_released"]["result"])
    for name, own in details.items():
        own["difference"] = float(np.abs(own.pop("result") - expected).sum() / np.abs(expected).sum())
        if not own["difference"] <= TOLERANCES[case]:
            raise SystemExit(f"In {case}, {name} differs from the released code by {own['difference']:.1%}.")
    return details


def medians(details):
    """The tuned peer is the faster of PyTorch with and without `torch.compile`."""
    times = {name: statistics.median(own["timings"]) for name, own in details.items()}
    times["torch_tuned"] = min(times["torch_tuned"], times.pop("torch_compiled", np.inf))
    return times


def show(case, times):
    print(case, *(f"{name} {s:.4f} s ({s / times['ours']:.2f}x)" for name, s in times.items()), sep="  ", flush=True)
