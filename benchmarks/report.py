"""Saved results as Markdown tables and a chart: `python -m benchmarks.report FILE`."""

import argparse
import json
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .case import Label
from .cases import GROUPS, cases_of

Row = dict[str, Any]

_SIZES = ("N", "C", "H x W", "K", "R x S", "Stride")
_PEERS = {"bf16": "tridnn fp16", "x32": "cuDNN NHWC", "matmul": "cuBLAS", "batched": "cuBLAS"}


def ratio(row: Row) -> float:
    """Of the untuned plan."""
    return row["peer_us"] / row["untuned_us"]


def tuned_ratio(row: Row) -> float:
    return row["peer_us"] / row["tridnn_us"]


def by_group(rows: Sequence[Row]) -> dict[str, list[Row]]:
    return {title: found for group, title in GROUPS.items() if (found := [r for r in rows if r["group"] == group])}


def summary(rows: Sequence[Row]) -> str:
    lines = ["| Group | Geometric mean | Worst case | Mean, tuned | Worst case, tuned |", "|---|--:|--:|--:|--:|"]
    for title, members in by_group(rows).items():
        cells = [title]
        for ratio_of in (ratio, tuned_ratio):
            ratios = list(map(ratio_of, members))
            cells += [f"{statistics.geometric_mean(ratios):.2f}", f"{min(ratios):.2f}"]
        lines.append(table_line(cells))
    return "\n".join(lines)


def spread_table(ratios: Mapping[str, Sequence[float]], digits: int = 2) -> str:
    """How the ratios of some kinds of layer spread, by title."""
    lines = ["| Layers | Count | Geometric mean | Worst case | Under 0.9 |", "|---|--:|--:|--:|--:|"]
    for title, own in ratios.items():
        mean, behind = statistics.geometric_mean(own), sum(each < 0.9 for each in own)
        lines.append(table_line([title, len(own), f"{mean:.{digits}f}", f"{min(own):.2f}", behind]))
    return "\n".join(lines)


def table_line(cells: Sequence[object]) -> str:
    return "|" + "".join(f" {cell} |" if cell != "" else " |" for cell in cells)


def _table(rows: Sequence[Row]) -> str:
    """The rows of one group, each with its case's sizes."""
    group = rows[0]["group"]
    labels = {case.name: case.label for case in cases_of([group])}
    figures = ["tridnn", _PEERS.get(group, "cuDNN"), "Ratio", "Ratio, tuned", "Share of the floor"]
    if group == "x32":
        figures.append("cuDNN int8x32")
    lines = [table_line([*_SIZES, "Note", *figures]), "|" + "--:|" * len(_SIZES) + "---|" + "--:|" * len(figures)]
    for row in rows:
        cells = [*labels.get(row["case"], Label(note=row["case"])), f"{row['untuned_us']:.1f}", f"{row['peer_us']:.1f}"]
        cells += [f"{ratio(row):.2f}", f"{tuned_ratio(row):.2f}", f"{row['floor_us'] / row['untuned_us']:.0%}"]
        if group == "x32":
            cells.append(f"{row['cudnn_x32_us']:.0f}" if row.get("cudnn_x32_us") else "")
        lines.append(table_line(cells))
    return "\n".join(lines)


def tables(rows: Sequence[Row]) -> str:
    """A heading and a table for each group."""
    return "\n\n".join(f"### {title}\n\n{_table(members)}" for title, members in by_group(rows).items())


def chart(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure  # needed for this alone

    groups = by_group([row for row in results["rows"] if row["group"] != "bf16"])
    axes = (figure := Figure((8, 1 + 0.4 * len(groups)), layout="constrained", facecolor="white")).subplots()
    for line, members in enumerate(groups.values()):
        ratios = list(map(ratio, members))
        axes.plot(ratios, [line] * len(ratios), "o", color="C0", alpha=0.5)
        axes.plot(statistics.geometric_mean(ratios), line, "|", color="black", markersize=18, markeredgewidth=2)
    axes.axvline(1, color="gray", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_yticks(range(len(groups)), [title.split(",")[0] for title in groups])
    axes.invert_yaxis()
    axes.set_xlabel("The peer's time over tridnn's, untuned: a dot per case, and the geometric mean")
    axes.set_title(f"{results['gpu']}, cuDNN {results['cudnn']}")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--chart", type=Path, help="where to draw it")
    options = parser.parse_args()
    results = json.loads(options.file.read_text())
    print(summary(results["rows"]), tables(results["rows"]), sep="\n\n")
    if options.chart:
        chart(results, options.chart)


if __name__ == "__main__":
    main()
