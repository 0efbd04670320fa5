"""spnet-jax beside PyTorch, as released and tuned: `python benchmarks/run.py --output FILE.json`.

Each contender has a process of its own, and they take turns. FILE.json gets the median seconds, and
FILE.details.json the first call (with compilation), every timing and the peak memory.
"""

import argparse
import importlib
import json
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the contenders share the GPU

from benchmarks import cases

# How far the contenders' results may differ: by dropout, bfloat16, near ties and random crops.
TOLERANCES = {"train_step": 0.03, "inference": 0.05, "multiscale_eval": 0.15, "input_pipeline": 0.1}
_contender = {}  # in a contender's process


def prepare(module_name, case, setting):
    module = importlib.import_module(f"benchmarks.{module_name}")
    module.start(setting)
    _contender.update(module=module, setting=setting, work=getattr(module, case)(setting))


def time_once():
    start = time.perf_counter()
    result = _contender["work"]()
    return time.perf_counter() - start, result


def peak_memory():
    on_host = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak = _contender["module"].device_memory() if _contender["setting"].gpu else on_host
    _contender.clear()  # ends a DataLoader's workers
    return peak


def write_inputs(folder):
    """Returns whether there is a GPU."""
    import torch
    from safetensors.torch import save_file

    from benchmarks import twin

    gpu = torch.cuda.is_available()
    cases.write_split(folder, "training", cases.SIZES * 8)
    cases.write_split(folder, "validation", cases.SIZES * 2 if gpu else cases.SIZES[:2])
    torch.manual_seed(0)
    model = twin.SPNet(classes=cases.CLASSES)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 4:
            torch.nn.init.kaiming_uniform_(parameter)
        elif name.endswith(("bn3.weight", "conv3.1.weight")):
            torch.nn.init.constant_(parameter, 0.3)  # keeps the residual sums near unit scale
    save_file(model.state_dict(), folder / "weights.safetensors")
    return gpu


def process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def measure(case, setting, rounds, with_compile):
    contenders = {name: (name, setting) for name in ("ours", "torch_as_released", "torch_tuned")}
    if with_compile and case != "input_pipeline":
        contenders["torch_compiled"] = "torch_tuned", setting._replace(compile=True)
    steps = setting.repeats if case in ("train_step", "inference") else 1
    details, results = {}, {}
    with ExitStack() as stack:
        workers = {name: stack.enter_context(process()) for name in contenders}
        for name, (module, own_setting) in contenders.items():
            workers[name].submit(prepare, module, case, own_setting).result()
            first, results[name] = workers[name].submit(time_once).result()
            details[name] = {"first_call": first, "timings": []}
            if case != "multiscale_eval":  # that one repeats its model's call many times anyway
                workers[name].submit(time_once).result()
        for _ in range(rounds):
            for name, worker in workers.items():
                details[name]["timings"].append(worker.submit(time_once).result()[0] / steps)
        for name, worker in workers.items():
            expected = np.array(results["torch_as_released"])
            difference = float(np.abs(results[name] - expected).sum() / np.abs(expected).sum())
            details[name] |= {"peak_gb": worker.submit(peak_memory).result() / 1e9, "difference": difference}
            if difference > TOLERANCES[case]:
                raise SystemExit(f"In {case}, {name} differs from the released code by {difference:.1%}.")
    return details


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--cases", nargs="+", choices=TOLERANCES, default=list(TOLERANCES))
    parser.add_argument("--rounds", type=int, help="by default 3, and 1 for multiscale_eval on a CPU")
    parser.add_argument("--no-compile", action="store_true", help="do not try torch.compile for the tuned peer")
    arguments = parser.parse_args()
    medians, details = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        with process() as worker:
            setting = cases.Setting(Path(folder), worker.submit(write_inputs, Path(folder)).result())
        for case in arguments.cases:
            rounds = arguments.rounds or (1 if case == "multiscale_eval" and not setting.gpu else 3)
            details[case] = measure(case, setting, rounds, not arguments.no_compile)
            times = medians[case] = {name: statistics.median(d["timings"]) for name, d in details[case].items()}
            times["torch_tuned"] = min(times["torch_tuned"], times.pop("torch_compiled", np.inf))
            print(
                case,
                *(f"{name} {s:.3f} s ({s / times['ours']:.2f}x)" for name, s in times.items()),
                sep="  ",
                flush=True,
            )
            arguments.output.write_text(json.dumps(medians, indent=2))
            arguments.output.with_suffix(".details.json").write_text(json.dumps(details, indent=2))


if __name__ == "__main__":
    main()
