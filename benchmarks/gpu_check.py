"""Is spnet-jax exact on this GPU, and twice as fast as tuned PyTorch? `python benchmarks/gpu_check.py --output FILE`

It runs offline from a checkout, on generated inputs, and rewrites FILE, as JSON, after each result. It needs Python
3.12, JAX, Flax, Orbax, PyTorch, and the small packages jaxtyping, lazy-loader, pydantic and safetensors.
"""

import argparse
import json
import multiprocessing
import signal
import sys
import tempfile
import time
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks import contest

CASES, GOAL = ("train_step", "inference", "multiscale_eval"), 2.0


def untimed(setting, cases, with_compile, record):
    """The exactness checks. Meanwhile `torch.compile`, which takes minutes, fills its cache."""
    with ExitStack() as stack:

        def start(*call):
            return stack.enter_context(contest.process()).submit(*call)

        checks = {name: start(contest.call, "exactness.check", setting, name) for name in ("float32", "bfloat16")}
        compiled = setting._replace(compile=True)
        warming = [start(contest.first_call, "torch_tuned", case, compiled) for case in cases if with_compile]
        for precision, check in checks.items():
            print(precision, check.result(), flush=True)
            record(precision, check.result())
        failures = [repr(one.exception()) for one in warming if one.exception()]
    if failures:
        print("The tuned peer runs without torch.compile, which failed:", failures[0])
    record("torch_compile", failures[0] if failures else with_compile)
    return all(check.result()["passed"] for check in checks.values()), with_compile and not failures


def timed(case, setting, with_compile, record):
    details = contest.measure(case, setting, 3, with_compile, profile=case != "multiscale_eval")
    times = contest.medians(details)
    contest.show(case, times)
    for kernel in details["ours"].get("slowest_kernels", [])[:10]:
        print(f"  {kernel['ms']:8.3f} ms  {kernel['operation']}  {kernel['kernel'][:90]}")
    ratio = times["torch_tuned"] / times["ours"]
    record(case, {"seconds": times, "times_tuned": ratio, "meets_goal": ratio >= GOAL, "details": details})


def out_of_time(*_):
    for child in multiprocessing.active_children():
        child.kill()
    raise SystemExit("Out of time. The output has the results so far; --cases runs the others.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--cases", nargs="*", choices=CASES, default=CASES)
    parser.add_argument("--no-compile", action="store_true", help="do not try torch.compile for the tuned peer")
    parser.add_argument("--small", action="store_true", help="a tiny model, to try the command itself on a CPU")
    parser.add_argument("--seconds", type=int, default=580, help="it stops after this long (580)")
    arguments = parser.parse_args()
    signal.signal(signal.SIGALRM, out_of_time)
    signal.alarm(arguments.seconds)
    results, began = {"versions": {name: version(name) for name in ("jax", "flax", "torch")}}, time.monotonic()

    def record(key, value):
        results.update({key: value, "elapsed_seconds": round(time.monotonic() - began)})
        arguments.output.write_text(json.dumps(results, indent=2))

    with tempfile.TemporaryDirectory() as folder:
        setting = contest.make_setting(Path(folder), arguments.small)
        with contest.process() as worker:
            platform, device = worker.submit(contest.call, "ours.device").result()
        record("device", device)
        if not arguments.small and not (setting.gpu and platform == "gpu"):
            raise SystemExit("JAX and PyTorch must both see a GPU. On a CPU, add --small or use benchmarks/run.py.")
        exact, with_compile = untimed(setting, arguments.cases, not arguments.no_compile, record)
        for case in arguments.cases:
            timed(case, setting, with_compile, record)
    if not exact:
        raise SystemExit("Our results differ from the twin's by more than the limits.")


if __name__ == "__main__":
    main()
