"""Compile for a described GPU in a second process, because one that interprets cannot, and read what comes out."""

import contextlib
import multiprocessing
import os
import re
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import triton


@contextlib.contextmanager
def new_process():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, TRITON_INTERPRET="0"):
            pool.submit(int).result()
        yield pool


def parameter_sizes(ptx):
    """The bytes of each parameter of a kernel. A tensor map has 128."""
    header = ptx.split(".entry")[1].split(")")[0]
    declared = re.findall(r"\.param[^,]*?\.[busf](8|32|64)\b[^,\[]*(?:\[(\d+)\])?", header)
    return [int(bits) // 8 * int(count or 1) for bits, count in declared]


def unwritten_addends(binary):
    """The additions that make a wgmma's descriptor from a register that nothing has written, or the stack pointer."""
    written, found = set(), []
    for instruction in machine_code(binary):
        operation, _, operands = re.sub(r"^@\S+ ", "", instruction).partition(" ")
        result, _, sources = operands.partition(",")
        is_high_word = "IADD3.X" in operation and re.search(r"-0x7fffffe0|0x40000040|-0x3ffffff0", sources)
        if is_high_word and not written.issuperset(re.findall(r"\bU?R\d+", sources)):
            found.append(instruction)
        for kind, number in re.findall(r"\b(U?R)(\d+)", result):
            count = 4 if re.search(r"128|\.4", operation) else 2 if re.search(r"64|WIDE|CS2R", operation) else 1
            written |= {f"{kind}{int(number) + each}" for each in range(count)} - {"R1"}
    return found


def machine_code(binary):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(binary.cubin)
        listing = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", file.name], text=True)
    return re.findall(r"/\*[0-9a-f]{4,5}\*/\s+([^;]*);", listing)
