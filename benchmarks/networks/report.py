"""The networks' saved results as a Markdown table: `python -m benchmarks.networks.report FILE...`."""

import argparse
import json
import statistics
from collections.abc import Sequence
from pathlib import Path

from ..report import Row, table_line
from .catalog import network
from .sides import OURS, PEER

_TIMES = {"called": "called_us", "replayed": "us"}


def _ratio(ours: Row, peer: Row, key: str) -> float | None:
    """The peer's time over tridnn's. A wrong result of tridnn's has none."""
    return peer[key] / ours[key] if key in ours and key in peer and ours["is_right"] else None


def _time(row: Row, key: str) -> str:
    if key not in row:
        return "failed" if "failure" in row else ""
    return f"{row[key]:,.0f}" + ("" if row["is_right"] else " (wrong)")


def _left_to_torch(row: Row) -> str:
    operators = (entry.partition(" in ")[0] for entry in row.get("left_to_torch", ()))
    return ", ".join(dict.fromkeys("attention" if "scaled_dot_product" in name else name for name in operators))


def table(rows: Sequence[Row]) -> str:
    """The fp16 sides, in microseconds. Of two rows for one network, batch and side, the later counts."""
    cases: dict[tuple[str, int], dict[str, Row]] = {}
    for row in rows:
        if row["side"] in (OURS, PEER):
            cases.setdefault((row["model"], row["batch"]), {})[row["side"]] = row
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


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.networks.report", description=__doc__)
    parser.add_argument("files", type=Path, nargs="+", help="a later file's rows replace an earlier one's")
    print(table([row for path in parser.parse_args().files for row in json.loads(path.read_text())["rows"]]))


if __name__ == "__main__":
    main()
