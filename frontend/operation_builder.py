"""The builder of operations. Setters fill ports, and each kind of operation says which ports it takes."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from ..layouts import fields
from ..layouts.errors import BadParamError
from ..ops.convolution.descriptor import ConvDesc
from ..ops.convolution.forward import ConvolutionForward
from ..ops.operation import Operation, OperationType
from ..ops.pointwise.descriptor import PointwiseDesc
from ..ops.pointwise.operation import Pointwise
from ..ops.tensor import Tensor
from .builder import Builder


class _Kind(NamedTuple):
    operation: type[Operation]
    renamed: Mapping[str, str]
    """From a port to the operation's field, where the two differ. Ports that share a field are spellings of it."""


_KINDS = {
    OperationType.CONVOLUTION_FORWARD: _Kind(ConvolutionForward, {"conv": "desc"}),
    OperationType.POINTWISE: _Kind(Pointwise, {"pw": "desc"}),
}
_POINTWISE_BACKWARD = _Kind(Pointwise, {"pw": "desc", "dy": "b", "dx": "y"})


class OperationBuilder(Builder):
    def __init__(self, kind: OperationType) -> None:
        super().__init__()
        self._kind = fields.instance(kind, OperationType, "the operation's kind")
        self._setters: dict[str, str] = {}

    def set_x_desc(self, x: Tensor) -> Self:
        return self._port("set_x_desc", Tensor, x=x)

    def set_w_desc(self, w: Tensor) -> Self:
        return self._port("set_w_desc", Tensor, w=w)

    def set_y_desc(self, y: Tensor) -> Self:
        return self._port("set_y_desc", Tensor, y=y)

    def set_b_desc(self, b: Tensor) -> Self:
        """The second operand of a pointwise mode."""
        return self._port("set_b_desc", Tensor, b=b)

    def set_t_desc(self, t: Tensor) -> Self:
        """BINARY_SELECT's condition."""
        return self._port("set_t_desc", Tensor, t=t)

    def set_dx_desc(self, dx: Tensor) -> Self:
        return self._port("set_dx_desc", Tensor, dx=dx)

    def set_dy_desc(self, dy: Tensor) -> Self:
        return self._port("set_dy_desc", Tensor, dy=dy)

    def set_c_desc(self, conv: ConvDesc) -> Self:
        return self._port("set_c_desc", ConvDesc, conv=conv)

    def set_pw_desc(self, pointwise: PointwiseDesc) -> Self:
        return self._port("set_pw_desc", PointwiseDesc, pw=pointwise)

    def set_alpha(self, alpha: float) -> Self:
        """Scales a convolution's result, or a pointwise mode's x."""
        return self._port("set_alpha", float, alpha=fields.real(alpha, "alpha"))

    def set_alpha2(self, alpha2: float) -> Self:
        """Scales a pointwise mode's second operand."""
        return self._port("set_alpha2", float, alpha2=fields.real(alpha2, "alpha2"))

    def set_beta(self, beta: float) -> Self:
        """Scales the output's earlier contents, which are then added. At 0 they are not read."""
        return self._port("set_beta", float, beta=fields.real(beta, "beta"))

    def build(self) -> Operation:
        pointwise = self._fields.get("pw")
        kind = _POINTWISE_BACKWARD if pointwise and pointwise.mode.is_backward else _KINDS[self._kind]
        accepted = {field.name: field for field in dataclasses.fields(kind.operation)}
        values: dict[str, Any] = {}
        setters: dict[str, str] = {}
        for port, value in self._fields.items():
            name, setter = kind.renamed.get(port, port), self._setters[port]
            if name in setters:
                raise BadParamError(f"{self._kind.name}: {setters[name]} and {setter} spell one port; call only one")
            if name in accepted:
                values[name], setters[name] = value, setter
            elif (port, value) not in (("alpha", 1), ("alpha2", 1), ("beta", 0)):  # C++ callers set these everywhere
                raise BadParamError(f"{self._kind.name}: {setter} does not apply to this operation")
        for name, field in accepted.items():
            if name not in values and field.default is dataclasses.MISSING:
                port = next((port for port, target in kind.renamed.items() if target == name), name)
                raise BadParamError(f"{self._kind.name}: {port} is not set; call {_setter_of(port)} before build")
        return kind.operation(**values)

    def _port(self, setter: str, kind: type, **values: object) -> Self:
        for port, value in values.items():
            fields.instance(value, kind, f"{self._kind.name}: the {port} given to {setter}")
            self._setters[port] = setter
        return self._set(**values)


def _setter_of(port: str) -> str:
    return {"conv": "set_c_desc"}.get(port, f"set_{port}_desc")
