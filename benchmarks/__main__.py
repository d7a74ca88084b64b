"""Print tridnn's times beside cuDNN's, and save them as JSON."""

import argparse
import importlib.util
import os
import sys

from . import report, saving
from .cases import GROUPS
from .workers import measure_all


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--jobs", type=int, default=min(16, os.cpu_count() or 1), help="processes that build plans")
    saving.add_output(parser)
    options = parser.parse_args()
    if importlib.util.find_spec("cudnn") is None:
        sys.exit('The benchmark needs nvidia-cudnn-frontend: pip install ".[benchmark]"')
    output = saving.output_path(options)
    print(f"Saving each row to {output}", flush=True)
    rows, failed = measure_all(
        tuple(options.groups), max(1, options.jobs), lambda rows: saving.write(output, rows=rows)
    )
    if rows:
        print(report.tables(rows), report.summary(rows), sep="\n\n")
        saving.save(output, rows=rows)
    if failed:
        sys.exit(f"These cases failed: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
