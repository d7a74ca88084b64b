"""A case as a tridnn graph."""

import torch

import tridnn.frontend as fe
from tridnn import layouts
from tridnn.frontend.search.tuning import shortlist
from tridnn.ops.engines import program_for, survey
from tridnn.ops.runtime.compiler import precompile

from .cases import BUFFER_SETS, Case, Run


class Ours:
    """With `x32`, activations are NCHW_VECT_C, and the filter and bias are in cuDNN's reordered form."""

    def __init__(self, case: Case, x32: bool = False) -> None:
        self.xs, self.ys, self.zs = (
            [layouts.to_vect_c(t, 32) if x32 else t for t in ts] for ts in (case.xs, case.ys, case.zs)
        )
        self.w = layouts.reorder_filter_int8x32(layouts.to_vect_c(case.w, 32)) if x32 else case.w
        self.bias = layouts.reorder_bias_int8x32(case.bias) if x32 else case.bias

        g = fe.GraphBuilder()
        x, w, bias = (
            g.input_like(self.xs[0], vectorized=x32),
            *(g.input_like(t, reordered=x32) for t in (self.w, self.bias)),
        )
        self._constants, self._rotating = {w: self.w, bias: self.bias}, {x: self.xs}
        y = x.conv(w, stride=case.layer.stride, padding=case.layer.R // 2)
        if case.is_int8:
            self._constants[scale := g.input_like(case.scale)] = case.scale
            y = y * scale
        if case.layer.residual:
            self._rotating[z := g.input_like(self.zs[0], vectorized=x32)] = self.zs
            y = y + z
        self._rotating[(y + bias).relu().output(case.dtype)] = self.ys
        self.graph = g.build()

    def compile_candidates(self) -> None:
        """Do the part of tuning that needs no GPU."""
        device = self.graph.handle.description
        for group in self.graph.groups:
            programs = [program_for([group], [c], device) for c in shortlist(survey(group, device).choices)]
            precompile((launch for program in programs for launch in program.launches), device)

    def runner(self, plan: fe.ExecutionPlan) -> Run:
        """Weights are prepared beforehand. Every other launch of the plan is in the time."""
        prepared = plan.prepare(self._constants)
        workspace = torch.empty(prepared.workspace_size, dtype=torch.uint8, device="cuda")

        def run(call: int) -> torch.Tensor:
            prepared({symbol: tensors[call % BUFFER_SETS] for symbol, tensors in self._rotating.items()}, workspace)
            return self.ys[call % BUFFER_SETS]

        return run
