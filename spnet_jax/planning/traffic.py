"""The kernels of a compiled program, and the bytes that they read and write, from its HLO text.

A kernel moves each of its operands and results once. Caches and libraries' scratch space are left out.
"""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(?P<entry>ENTRY )?(?P<name>%\S+) [^\n]*\{\n(?P<body>.*?)^\}", re.M | re.S)
_INSTRUCTION = re.compile(
    r"^ +(?:ROOT )?(?P<name>%\S+) = (?P<result>.+?) (?P<operation>[a-z][\w-]*)\((?P<operands>.*?)\)(?P<attributes>.*)",
    re.M,
)
_NAME = re.compile(r"%[\w.-]+")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(?P<bits>\d+)\w*)\[(?P<sides>[\d,]*)\]")
_SCRATCH = re.compile(r"\b[su]8\[\d+\]")
_BOOKKEEPING = (
    "after-all", "bitcast", "constant", "get-tuple-element", "parameter", "partition-id", "replica-id", "tuple",
)  # fmt: skip
_COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter")


class Launch(NamedTuple):
    operation: str
    times: int
    read: int  # bytes, each time
    written: int

    @property
    def collective(self) -> str | None:
        return next((kind for kind in _COLLECTIVES if self.operation.startswith(kind)), None)


def launches(program: str) -> list[Launch]:
    """A loop's body counts for each trip, or once if the trips depend on the data."""
    bodies = {"ENTRY" if found["entry"] else found["name"]: found["body"] for found in _COMPUTATION.finditer(program)}
    return list(_launches_in("ENTRY", bodies, 1))


def _launches_in(computation: str, bodies: dict[str, str], times: int) -> Iterator[Launch]:
    instructions = list(_INSTRUCTION.finditer(bodies[computation]))
    results = {one["name"]: one["result"] for one in instructions}
    for one in instructions:
        operation, attributes = one["operation"], one["attributes"]
        if operation in ("while", "call"):
            trips = re.findall(r'"known_trip_count":\{"n":"(\d+)"', attributes) or [1]
            (inner,) = re.findall(rf"(?:body|to_apply)=({_NAME.pattern})", attributes)
            yield from _launches_in(inner, bodies, times * int(trips[0]))
        elif operation not in _BOOKKEEPING and not operation.endswith("-done"):
            written = _bytes(_SCRATCH.sub("", one["result"]) if operation == "custom-call" else one["result"])
            read = sum(_bytes(results[name]) for name in _NAME.findall(one["operands"]))
            is_slice = one["name"].startswith("%wrapped_slice")  # which reads no more than it writes
            yield Launch(operation, times, written if is_slice else read, written)


def _bytes(shapes: str) -> int:
    total = 0
    for array in _ARRAY.finditer(shapes):
        sides = [int(side) for side in array["sides"].split(",") if side]
        total += math.prod(sides) * int(array["bits"] or 8) // 8
    return total
