"""A case as a tridnn graph."""

from types import SimpleNamespace

import torch

import tridnn.frontend as fe
from tridnn import layouts
from tridnn.frontend.commands.common import tf32
from tridnn.frontend.search.options import Options
from tridnn.frontend.search.tuning import shortlist
from tridnn.ops.runtime.compiler import precompile
from tridnn.ops.selection import program_for

from .case import BUFFER_SETS, Case, Data, Run, Tensors


class Ours:
    """In the x32 group, activations are NCHW_VECT_C, and the filter and bias are in cuDNN's reordered form.

    With `plain_weights` those two are left as they are, so that no launch of the plan is for them alone.
    """

    def __init__(self, case: Case, handle: fe.Handle | None = None, plain_weights: bool = False) -> None:
        self.case, self._is_x32 = case, case.group == "x32"
        self._reordered = ("w", "bias") if self._is_x32 and not plain_weights else ()
        self.allow = [fe.NumericalNote.WINOGRAD, fe.NumericalNote.FFT] * case.is_exact_fp32  # as cuDNN may
        self.allow += [fe.NumericalNote.REDUCED_PRECISION_REDUCTION] * (case.dtype is torch.float8_e4m3fn)  # and does
        g, x32 = fe.GraphBuilder(handle or fe.Handle()), self._is_x32
        self._symbols = {
            name: g.input_like(t, vectorized=x32 and t.ndim == 5, reordered=name in self._reordered)
            for name, t in self.packed(case.activations | case.weights).items()
        }
        for name, result in case.in_tridnn(SimpleNamespace(**self._symbols)).items():
            stored = case.outputs[name]
            self._symbols[name] = result.output(stored.dtype, stride=None if x32 else stored.stride())
        self.graph = g.build()

    def packed(self, tensors: Tensors) -> Tensors:
        if not self._is_x32:
            return tensors
        plain = self.case.weights.keys() - self._reordered
        found = tensors | {
            name: layouts.to_vect_c(t, 32) for name, t in tensors.items() if name not in plain and t.dtype == torch.int8
        }
        reorder = {"w": layouts.reorder_filter_int8x32, "bias": layouts.reorder_bias_int8x32}
        return found | {name: reorder[name](found[name]) for name in self._reordered}

    def default_config(self) -> fe.EngineConfig:
        """The untuned one, with TF32 just where the case asks for it."""
        with tf32(self.case.tf32):
            return self.graph.config(allow=self.allow)

    def compile_candidates(self) -> None:
        """Do the part of tuning that needs no GPU."""
        graph, device = self.graph, self.graph.handle.description
        options = Options(graph.handle, graph.graph, graph.groups, self.allow, None, None)
        for group, choices in zip(graph.groups, options.choices, strict=True):
            programs = [program_for([group], [choice], device) for choice in shortlist(choices)]
            precompile((launch for program in programs for launch in program.launches), device)

    def runner(self, plan: fe.ExecutionPlan, data: Data) -> tuple[Run, int]:
        """And its workspace size. Weights are prepared beforehand. Every other launch is in the time."""
        case, symbols, sets = self.case, self._symbols, list(map(self.packed, data.sets))
        prepared = plan.prepare({symbols[name]: sets[0][name] for name in case.weights})
        workspace = torch.empty(prepared.workspace_size, dtype=torch.uint8, device="cuda")

        def run(call: int) -> Tensors:
            tensors = sets[call % BUFFER_SETS]
            prepared({symbols[name]: tensors[name] for name in case.activations | case.outputs}, workspace)
            return {name: tensors[name] for name in case.outputs}

        return run, prepared.memory
