"""spnet-jax beside PyTorch, as released and tuned: `python benchmarks/run.py --output FILE.json`.

FILE.json gets the median seconds, and FILE.details.json the first call (with compilation), every timing and the
peak memory.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks import cases, contest


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--cases", nargs="+", choices=contest.TOLERANCES, default=list(contest.TOLERANCES))
    parser.add_argument("--rounds", type=int, help="by default 5, and 2 for multiscale_eval")
    parser.add_argument("--no-compile", action="store_true", help="do not try torch.compile for the tuned peer")
    arguments = parser.parse_args()
    medians, details = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        setting = contest.make_setting(Path(folder))
        with contest.process() as worker:
            worker.submit(contest.call, "pipelines.write_split", setting.folder, "training", cases.SIZES * 8).result()
        for case in arguments.cases:
            rounds = arguments.rounds or (2 if case == "multiscale_eval" else 5)
            details[case] = contest.measure(case, setting, rounds, not arguments.no_compile)
            medians[case] = contest.medians(details[case])
            contest.show(case, medians[case])
            arguments.output.write_text(json.dumps(medians, indent=2))
            arguments.output.with_suffix(".details.json").write_text(json.dumps(details, indent=2))


if __name__ == "__main__":
    main()
