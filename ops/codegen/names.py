"""The names that kernels have in a profile. Only words of tridnn's own enter them."""

from collections.abc import Iterable

from ...layouts import DataType
from ..ir.pointwise import Pointwise
from ..passes.group import Group

_MOST_OPERATIONS = 3
_TYPE_NAMES = {
    DataType.FLOAT: "f32",
    DataType.DOUBLE: "f64",
    DataType.HALF: "f16",
    DataType.BFLOAT16: "bf16",
    DataType.FP8_E4M3: "e4m3",
    DataType.FP8_E5M2: "e5m2",
    DataType.INT8: "i8",
    DataType.UINT8: "u8",
    DataType.INT32: "i32",
    DataType.INT64: "i64",
    DataType.BOOLEAN: "bool",
}


def kernel_name(
    method: str, group: Group, tile: Iterable[int], tf32: bool = False, operands: DataType | None = None
) -> str:
    """The method, the operation, the type and the tile, as in `hopper_fprop_f16_128x128x64`.

    `operands` is the type that is multiplied, where that may not be the anchor's. A group without an anchor is named
    for its first few operations, and for the type of its first result.
    """
    if group.anchor:
        operation, data_type = group.anchor.label, operands or group.anchor.operand_type
    else:
        computing = (op for op in group.epilogue if not (isinstance(op, Pointwise) and op.is_copy))
        labels = list(dict.fromkeys(op.tag.lower().removesuffix("_fwd") for op in computing))
        operation, data_type = "_".join(labels[:_MOST_OPERATIONS]) or "copy", group.stored[0].data_type
    return f"{method}_{operation}_{'tf32' if tf32 else _TYPE_NAMES[data_type]}_{'x'.join(map(str, tile))}"
