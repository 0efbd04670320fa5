"""Where our time goes, by JAX's profiler."""

import tempfile
from collections import Counter
from pathlib import Path

import jax


def slowest_kernels(work, repeats, count=25):
    """For each, the milliseconds and the launches in one of the work's `repeats`."""
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            work()
        planes = list(jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb")))).planes)
    streams = [line for p in planes if "GPU" in p.name for line in p.lines if line.name.startswith("Stream")]
    nanoseconds, launches = Counter(), Counter()
    for line in streams or [line for plane in planes for line in plane.lines]:
        for event in line.events:
            operation = dict(event.stats).get("hlo_op")
            if operation or streams:
                nanoseconds[operation, event.name] += event.duration_ns
                launches[operation, event.name] += 1
    return [
        {"operation": key[0], "kernel": key[1], "ms": total / repeats / 1e6, "launches": launches[key] / repeats}
        for key, total in nanoseconds.most_common(count)
    ]
