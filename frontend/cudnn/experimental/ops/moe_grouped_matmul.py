"""Grouped matmul for experts, which is out of scope."""

from typing import Any, NoReturn

from ...errors import cudnnGraphNotSupportedError
from ...operations.out_of_scope import EXPERTS


def moe_grouped_matmul(*arguments: Any, **keywords: Any) -> NoReturn:
    raise cudnnGraphNotSupportedError(EXPERTS)
