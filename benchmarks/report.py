"""Saved results as Markdown tables and a chart: `python -m benchmarks.report FILE`."""

import argparse
import json
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .cases import GROUPS

Row = dict[str, Any]


def ratio(row: Row) -> float:
    return row["peer_us"] / row["tridnn_us"]


def by_group(rows: Sequence[Row]) -> dict[str, list[Row]]:
    return {title: found for group, title in GROUPS.items() if (found := [r for r in rows if r["group"] == group])}


def summary(rows: Sequence[Row]) -> str:
    lines = ["| Group | Geometric mean | Worst case |", "|---|--:|--:|"]
    for title, members in by_group(rows).items():
        ratios = list(map(ratio, members))
        lines.append(f"| {title} | {statistics.geometric_mean(ratios):.2f} | {min(ratios):.2f} |")
    shares = [row["tridnn_us"] / row["untuned_us"] for row in rows]
    untuned = f"{statistics.geometric_mean(shares):.2f} | {min(shares):.2f}"
    return "\n".join([*lines, f"| All cases untuned, against tuned | {untuned} |"])


def table(rows: Sequence[Row]) -> str:
    lines = ["| Case | tridnn | cuDNN | Ratio | Share of the floor |", "|---|--:|--:|--:|--:|"]
    for title, members in by_group(rows).items():
        lines.append(f"| **{title}** | | | | |")
        for row in members:
            own = f" ({row['cudnn_x32_us']:.0f})" if row.get("cudnn_x32_us") else ""
            times = f"{row['tridnn_us']:.1f} | {row['peer_us']:.1f}{own}"
            lines.append(f"| {row['case']} | {times} | {ratio(row):.2f} | {row['floor_us'] / row['tridnn_us']:.0%} |")
    return "\n".join(lines)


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
    axes.set_xlabel("cuDNN's time over tridnn's: a dot per case, and the geometric mean")
    axes.set_title(f"{results['gpu']}, cuDNN {results['cudnn']}")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--chart", type=Path, help="where to draw it")
    options = parser.parse_args()
    results = json.loads(options.file.read_text())
    print(summary(results["rows"]), table(results["rows"]), sep="\n\n")
    if options.chart:
        chart(results, options.chart)


if __name__ == "__main__":
    main()
