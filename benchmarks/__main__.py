"""Print tridnn's times beside cuDNN's, and save them as JSON."""

import argparse
import functools
from collections.abc import Sequence

from . import report
from .cases import GROUPS, jobs
from .workers import add_options, measure_and_save


def _tables(rows: Sequence[report.Row]) -> str:
    return f"{report.tables(rows)}\n\n{report.summary(rows)}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS))
    add_options(parser)
    options = parser.parse_args()
    measure_and_save(options, functools.partial(jobs, tuple(options.groups)), options.groups, _tables, tune=True)


if __name__ == "__main__":
    main()
