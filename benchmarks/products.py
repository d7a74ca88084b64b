"""A linear layer's matmul, bare or with a transformer's epilogue, and a batched one. The peer is cuBLAS."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F

import tridnn.frontend as fe

from .case import Case, Label, Stage, Tensors, like

Epilogue = Literal["", "bias, GELU", "bias, fp32 residual"]
_TYPE_NAMES = {torch.bfloat16: "", torch.int8: "int8", torch.float8_e4m3fn: "e4m3"}


class Product(Case):
    """`[M, K] @ [K, N]`. b is stored as `[N, K]`, and is not prepared. Int8 gives int32, and FP8 gives bf16."""

    group = "matmul"

    def __init__(self, M: int, K: int, N: int, dtype: torch.dtype = torch.bfloat16, epilogue: Epilogue = "") -> None:
        self.name = ", ".join(filter(None, (f"{M}x{K} by {K}x{N}", _TYPE_NAMES[dtype], epilogue)))
        self.label, self.products, self.epilogue = Label(note=self.name), M * K * N, epilogue
        self.activations = {"a": like(M, K, dtype=dtype), "b": like(N, K, dtype=dtype).T}
        self.weights = {"bias": like(1, N, dtype=dtype)} if epilogue else {}
        self.outputs = {"y": like(M, N, dtype=torch.int32 if dtype is torch.int8 else torch.bfloat16)}
        if "residual" in epilogue:
            self.activations["z"] = self.outputs["y"] = like(M, N, dtype=torch.float32)

    def _spelled(self, t: Any, gelu: Callable[[Any], Any]) -> Any:
        if not self.epilogue:
            return t.a @ t.b
        return gelu(t.a @ t.b + t.bias) if "GELU" in self.epilogue else t.a @ t.b + t.bias + t.z

    def in_tridnn(self, t: Any) -> dict[str, fe.Symbol]:
        return {"y": self._spelled(t, fe.Symbol.gelu)}

    def in_torch(self, t: Any) -> Tensors:
        return {"y": self._spelled(t, F.gelu)}

    def in_cudnn(self) -> Sequence[Sequence[Stage]]:
        return []

    def torch_calls(self) -> dict[str, Callable[[Any], Tensors]]:
        if self.dtype is torch.int8:
            return {"cuBLAS": lambda t: {"y": torch._int_mm(t.a, t.b)}}
        if self.dtype is torch.float8_e4m3fn:
            one = torch.ones((), device="cuda")
            return {"cuBLAS": lambda t: {"y": torch._scaled_mm(t.a, t.b, one, one, out_dtype=torch.bfloat16)}}
        return {"cuBLAS": self.in_torch}


class BatchedProduct(Product):
    """`[B, M, K] @ [B, K, N]` in bf16, as `torch.bmm` takes it. If `transposed`, b is stored as `[B, N, K]`."""

    group = "batched"

    def __init__(self, B: int, M: int, K: int, N: int, transposed: bool = False) -> None:
        def matrices(rows: int, columns: int) -> torch.Tensor:
            return like(B, rows, columns, dtype=torch.bfloat16, channels_last=False)

        super().__init__(M, K, N)
        self.name = f"{B} times {self.name}" + (", transposed" if transposed else "")
        self.label, self.products = Label(note=self.name), B * M * K * N
        self.activations = {"a": matrices(M, K), "b": matrices(N, K).mT if transposed else matrices(K, N)}
        self.outputs = {"y": matrices(M, N)}
