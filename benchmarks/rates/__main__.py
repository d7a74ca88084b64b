"""Time random layers' configs on an H100 or an H200, or fit the cost models to such timings."""

import argparse
import json
from pathlib import Path

import tridnn.frontend as fe

from .. import saving
from . import timings
from .layers import cases

SAVED = Path(__file__).parents[1] / "results" / "rates.json"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.rates", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("compile", help="fill the cache folder with the kernels that measuring needs; needs no GPU")
    saving.add_output(commands.add_parser("measure", help="check and time the configs"))
    for name, what in (("fit", "print the rates that fit best"), ("judge", "print how good the first choices are")):
        commands.add_parser(name, help=what).add_argument("file", type=Path, nargs="?", default=SAVED)
    commands.choices["fit"].add_argument("--only", nargs="+", default=(), metavar="RATE", help="the others are held")
    options = parser.parse_args()
    if options.command in ("fit", "judge"):
        from . import fitting  # needs SciPy

        rows = json.loads(options.file.read_text())["rows"]
        if options.command == "judge":
            print(fitting.table(rows))
            return
        known = {name for model in fitting.MODELS.values() for name in model.module.RATES._fields}
        if unknown := set(options.only) - known:
            parser.error(f"no cost model has a rate {min(unknown)!r}")
        for engine, rates in fitting.all_fitted(rows, options.only):
            print(f"{engine}: {rates}", flush=True)
        return
    output = saving.output_path(options) if options.command == "measure" else None
    handle = fe.Handle() if output else fe.Handle.for_target("h100")
    groups = {title: timings.group_of(case, handle) for title, case in cases().items()}
    timings.compile_all(list(groups.values()), handle)
    if output:
        rows, target = [], "h200" if "H200" in handle.description.name else "h100"
        for title, group in groups.items():
            rows.append({"case": title, "target": target, "us": timings.microseconds(group, handle)})
            saving.write(output, rows=rows)
        saving.save(output, rows=rows)


if __name__ == "__main__":
    main()
