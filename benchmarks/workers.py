"""Spread the layers over processes, since building plans takes far longer than timing them."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from .cases import CORE_LAYERS, Layer


def measure(layer: Layer, groups: tuple[str, ...], all_built: Any, gpu: Any) -> list[dict[str, Any]]:
    """In a process of its own. The processes build together, and then time one at a time."""
    try:
        from .measure import Measurement  # needs the optional cuDNN frontend

        measurement = Measurement(layer, groups)
    finally:
        all_built.wait()
    with gpu:
        return measurement.rows()


def measure_all(groups: tuple[str, ...], jobs: int) -> list[dict[str, Any]]:
    rows, context = [], multiprocessing.get_context("spawn")
    with context.Manager() as manager:
        for first in range(0, len(CORE_LAYERS), jobs):
            layers = CORE_LAYERS[first : first + jobs]
            shared = (groups, manager.Barrier(len(layers)), manager.Lock())
            with ProcessPoolExecutor(len(layers), context) as pool:
                for future in [pool.submit(measure, layer, *shared) for layer in layers]:
                    rows += future.result()
    return rows
