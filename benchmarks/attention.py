"""Attention in bf16 with the default plans, beside cuDNN and FlashAttention-2 as torch calls them."""

import argparse
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from tridnn.frontend import pytorch
from tridnn.frontend.search.timing import microseconds

from . import saving
from .report import table_line

_MOST_ERROR = 1.5  # times FlashAttention-2's, against float64


class Case(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    head_size: int
    causal: bool = False

    def tensors(self) -> list[Tensor]:
        """q, k, v and the gradient of o, stored as `[batch, positions, heads, head size]`."""
        q, kv = (self.queries, self.heads), (self.keys, self.kv_heads)
        shapes = ((self.batch, *shape, self.head_size) for shape in (q, kv, kv, q))
        return [torch.randn(shape, dtype=torch.bfloat16, device="cuda").transpose(1, 2) for shape in shapes]


CASES = (
    Case(4, 16, 16, 4096, 4096, 128),
    Case(4, 16, 16, 4096, 4096, 128, causal=True),
    Case(2, 32, 8, 8192, 8192, 128, causal=True),
    Case(4, 32, 32, 4096, 4096, 64),
    Case(16, 12, 12, 1024, 1024, 64, causal=True),
    Case(64, 12, 12, 197, 197, 64),
    Case(16, 8, 8, 1500, 1500, 64),
    Case(2, 10, 10, 4096, 77, 64),
    Case(2, 8, 8, 4096, 4096, 40),
    Case(2, 8, 8, 4096, 4096, 256),
    Case(512, 4, 4, 49, 49, 32),
    Case(32, 32, 8, 1, 4096, 128),
)


def _by_torch(backend: SDPBackend) -> Callable[..., Tensor]:
    def attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(q, k, v, **options)

    return attention


SIDES: dict[str, Callable[..., Tensor]] = {
    "tridnn": pytorch.attention,
    "cudnn": _by_torch(SDPBackend.CUDNN_ATTENTION),
    "flash": _by_torch(SDPBackend.FLASH_ATTENTION),
}


def _passes(side: Callable[..., Tensor], case: Case, tensors: Sequence[Tensor], trains: bool) -> list[Tensor]:
    """o and, in training, the three gradients."""
    leaves = [x.detach().requires_grad_(trains) for x in tensors[:3]]
    o = side(*leaves, is_causal=case.causal, enable_gqa=case.heads != case.kv_heads)
    return [o.detach(), *torch.autograd.grad(o, leaves, tensors[3])] if trains else [o]


def _error_ratio(case: Case, tensors: Sequence[Tensor], trains: bool) -> float:
    """The most that a result's error is of FlashAttention-2's, on the last sample's last head of k and v."""
    group = case.heads // case.kv_heads

    def last(found: Sequence[Tensor], counts: Sequence[int]) -> list[Tensor]:
        return [x[-1:, -count:].double() for x, count in zip(found, counts, strict=False)]

    exact = _passes(_by_torch(SDPBackend.MATH), case, last(tensors, (group, 1, 1, group)), trains)
    ours, flash = (
        last(_passes(SIDES[side], case, tensors, trains), (group, group, 1, 1)) for side in ("tridnn", "flash")
    )
    return max(float((a - x).norm() / (b - x).norm()) for a, b, x in zip(ours, flash, exact, strict=True))


def measure(case: Case) -> dict[str, Any]:
    """Decoding, which has one query, is timed without a backward pass."""
    tensors, row = case.tensors(), case._asdict()
    for name, trains in {"forward": False, "both": True}.items():
        if trains and case.queries == 1:
            continue
        error = _error_ratio(case, tensors, trains)
        if not error <= _MOST_ERROR:
            raise AssertionError(f"{case}: tridnn's error is {error:.2f} times FlashAttention-2's")
        runs = [lambda _, side=side, trains=trains: _passes(side, case, tensors, trains) for side in SIDES.values()]
        times = microseconds(runs, tensors[0].device, sampling=7, calls=4, capture=False)
        row[name] = dict(zip(SIDES, (round(time, 1) for time in times), strict=True)) | {"error_ratio": round(error, 3)}
    return row


def _ratio(times: dict[str, float]) -> float:
    return times["cudnn"] / times["tridnn"]


def table(rows: Sequence[dict[str, Any]]) -> str:
    titles = ["B, H, Hk, Sq, Skv, D", "tridnn", "cuDNN", "Ratio", "tridnn, both", "cuDNN, both", "Ratio, both"]
    lines = [table_line(titles), "|---|" + "--:|" * 6]
    for row in rows:
        cells = [", ".join(str(row[size]) for size in Case._fields[:-1]) + ", causal" * row["causal"]]
        for times in (row.get("forward"), row.get("both")):
            cells += [f"{times['tridnn']:,}", f"{times['cudnn']:,}", f"{_ratio(times):.2f}"] if times else [""] * 3
        lines.append(table_line(cells))
    ratios = [[_ratio(row[name]) for row in rows if name in row] for name in ("forward", "both")]
    for title, summary in (("Geometric mean", statistics.geometric_mean), ("Worst case", min)):
        lines.append(table_line([title, "", "", f"{summary(ratios[0]):.2f}", "", "", f"{summary(ratios[1]):.2f}"]))
    return "\n".join(lines)


def main() -> None:
    options = saving.parse(argparse.ArgumentParser(prog="python -m benchmarks.attention", description=__doc__))
    rows = []
    for case in CASES:
        rows.append(measure(case))
        saving.write(options.output, rows=rows)
    print(table(rows))
    saving.save(options.output, rows=rows)


if __name__ == "__main__":
    main()
