"""The networks' saved results as Markdown tables: `python -m benchmarks.networks.report FILE...`."""

import argparse
import json
import statistics
from collections.abc import Collection, Sequence
from pathlib import Path

from ..report import Row, table_line
from .catalog import network
from .sides import INT8_SIDES, OURS, PEER

_TIMES = {"called": "called_us", "replayed": "us"}
_LAYOUTS = {"NHWC": "int8 nhwc", "x32": "int8 x32"}


def _ratio(ours: Row, peer: Row, key: str) -> float | None:
    """The other side's time over tridnn's. A wrong result of tridnn's has none."""
    return peer[key] / ours[key] if key in ours and key in peer and ours["is_right"] else None


def _time(row: Row, key: str) -> str:
    if key not in row:
        return "failed" if "failure" in row else ""
    return f"{row[key]:,.0f}" + ("" if row["is_right"] else " (wrong)")


def _left_to_torch(row: Row) -> str:
    operators = (entry.partition(" in ")[0] for entry in row.get("left_to_torch", ()))
    return ", ".join(dict.fromkeys("attention" if "scaled_dot_product" in name else name for name in operators))


def _cases(rows: Sequence[Row], sides: Collection[str]) -> dict[tuple[str, int], dict[str, Row]]:
    """These sides' rows, by network and batch. Of two rows for one network, batch and side, the later counts."""
    cases: dict[tuple[str, int], dict[str, Row]] = {}
    for row in rows:
        if row["side"] in sides:
            cases.setdefault((row["model"], row["batch"]), {})[row["side"]] = row
    return cases


def table(rows: Sequence[Row]) -> str:
    """The float sides, in microseconds."""
    cases = _cases(rows, (OURS, PEER))
    figures = [title for way in _TIMES for title in (f"tridnn {way}", f"Inductor {way}", f"Ratio {way}")]
    lines = [table_line(["Network", "Batch", "Plans", "Left to torch", *figures])]
    lines.append("|---|--:|--:|---|" + "--:|" * len(figures))
    ratios: dict[str, list[float]] = {key: [] for key in _TIMES.values()}
    for (model, batch), sides in cases.items():
        ours, peer = sides.get(OURS, {}), sides.get(PEER, {})
        cells = [network(model).title, batch, ours.get("plans", ""), _left_to_torch(ours)]
        for key, found in ratios.items():
            if ratio := _ratio(ours, peer, key):
                found.append(ratio)
            cells += [_time(ours, key), _time(peer, key), f"{ratio:.2f}" if ratio else ""]
        lines.append(table_line(cells))
    for title, summarize in (("Geometric mean", statistics.geometric_mean), ("Worst case", min)):
        cells = [title, "", "", ""]
        for found in ratios.values():
            count = f" ({len(found)} of {len(cases)})" if len(found) < len(cases) else ""
            cells += ["", "", f"{summarize(found):.2f}{count}" if found else ""]
        lines.append(table_line(cells))
    return "\n".join(lines)


def memory_table(rows: Sequence[Row]) -> str:
    """Of training: each side's peak, and the error of tridnn's worst gradient over eager's."""
    titles = ["Network", "tridnn, MiB", "Inductor, MiB", "Ratio", "Worst gradient", "Repeats its bits"]
    lines = [table_line(titles), "|---|--:|--:|--:|--:|---|"]
    for (model, _), sides in _cases(rows, (OURS, PEER)).items():
        ours, peer = sides.get(OURS, {}), sides.get(PEER, {})
        if "peak_mib" in ours and "peak_mib" in peer:
            peaks = [f"{ours['peak_mib']:,}", f"{peer['peak_mib']:,}", f"{ours['peak_mib'] / peer['peak_mib']:.2f}"]
            error = f"{ours['error'] / ours['yardstick_error']:.2f}"
            lines.append(table_line([network(model).title, *peaks, error, "yes" if ours["repeats"] else "no"]))
    return "\n".join(lines)


def _dense_convolutions(rows: Sequence[Row]) -> str:
    """How many are in int8, in the layout that has fewer."""
    counts = [
        (row["dense_convolutions_in_int8"], row["dense_convolutions"]) for row in rows if "dense_convolutions" in row
    ]
    return "{} of {}".format(*min(counts)) if counts else ""


def int8_table(rows: Sequence[Row]) -> str:
    """The int8 sides beside tridnn's fp16, replayed, in microseconds."""
    ratio_titles = [f"Ratio {layout}" for layout in _LAYOUTS]
    figures = ["Batch", "fp16", *_LAYOUTS, *ratio_titles, "Images a second", "Dense convolutions in int8"]
    lines = [table_line(["Network", *figures]), "|---|" + "--:|" * len(figures)]
    in_fp16 = _cases(rows, [OURS])
    for (model, batch), sides in _cases(rows, INT8_SIDES).items():
        fp16 = in_fp16.get((model, batch), {}).get(OURS, {})
        layouts = [sides.get(side, {}) for side in _LAYOUTS.values()]
        ratios = [_ratio(row, fp16, "us") for row in layouts]
        rates = [batch * 1e6 / row["us"] for row in layouts if "us" in row and row["is_right"]]
        cells = [network(model).title, batch, *(_time(row, "us") for row in (fp16, *layouts))]
        cells += [f"{ratio:.2f}" if ratio else "" for ratio in ratios]
        cells += [f"{max(rates):,.0f}" if rates else "", _dense_convolutions(layouts)]
        lines.append(table_line(cells))
    return "\n".join(lines)


def tables(rows: Sequence[Row]) -> str:
    """Those that have rows."""
    kinds = ((table, (OURS, PEER)), (int8_table, tuple(INT8_SIDES)))
    found = [make(rows) for make, sides in kinds if _cases(rows, sides)]
    if any("peak_mib" in row for row in rows):
        found.append(memory_table(rows))
    return "\n\n".join(found)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.networks.report", description=__doc__)
    parser.add_argument("files", type=Path, nargs="+", help="a later file's rows replace an earlier one's")
    print(tables([row for path in parser.parse_args().files for row in json.loads(path.read_text())["rows"]]))


if __name__ == "__main__":
    main()
