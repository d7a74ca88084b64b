"""What a warp-specialised kernel may use of an SM: registers for each role, and shared memory for its pipeline.

An SM has 65,536 registers. A kernel starts with the same number in every thread, and its warpgroups then trade them.
"""

import triton.language as tl

WARPGROUP = 4
"""Warps. A role of fewer still takes the registers of a whole warpgroup."""

LAUNCH_REGISTERS = {3: 168, 4: 128, 5: 96}
"""Per thread at the start, by the most warpgroups that the kernel has."""
TMA_PRODUCER_REGISTERS = tl.constexpr(40)
PROLOGUE_PRODUCER_REGISTERS = tl.constexpr(72)
CONSUMER_REGISTERS = {3: 232, 4: 200, 5: 144}
"""For each of two consumer warpgroups, by the kernel's warpgroups. Those past the third run a prologue."""
MAX_ACCUMULATOR_REGISTERS = 128

RESERVED_SHARED_BYTES = 1024
"""For barriers, and for the arguments that Triton passes to each role."""
MIN_STAGES, MAX_STAGES = 3, 12
