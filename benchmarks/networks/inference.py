"""A side that runs a network in fp16 or in int8, checked against eager torch."""

import copy
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.utils import counters

import tridnn.frontend as fe
from tridnn.frontend import int8, pytorch
from tridnn.frontend.search.tuning import shortlist
from tridnn.ops.runtime.compiler import precompile
from tridnn.ops.selection import program_for, survey

from .catalog import network
from .sides import INT8_SIDES, OURS, PEER, Job, Side, compile_without_running, relative_error

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d)
_CALIBRATION_IMAGES, _EVALUATED_IMAGES = 16, 2


class InferenceSide(Side):
    def __init__(self, job: Job) -> None:
        torch.manual_seed(0)
        self._job, chosen = job, network(job.model)
        inputs = chosen.inputs(_CALIBRATION_IMAGES + job.batch, job.size, job.device)
        self._samples, self._x = inputs[:_CALIBRATION_IMAGES], inputs[_CALIBRATION_IMAGES:].clone()
        self._model = chosen.with_random_weights(self._samples.float()).half()
        # torch keeps cuDNN's choices per thread. Those made here, by heuristics, must not become the peer's.
        with ThreadPoolExecutor(1) as thread:
            self._exact, self._yardstick = thread.submit(torch.no_grad()(self._eager_results)).result()
        self.release()
        self._run = self._built(tune=False)
        if isinstance(self._run, int8.Int8Model):
            self.release()
            self._yardstick = copy.deepcopy(self._run).cpu()(self._x[:_EVALUATED_IMAGES].cpu()).to(job.device)
        if job.side == PEER:
            compile_without_running(self._step)
        else:
            self._facts = self._checked()
            if job.tune:
                _compile_candidates(self._plans())
        self.release()

    def check(self) -> dict[str, Any]:
        if self._job.side == PEER:
            self._facts = self._checked()
        return self._facts

    def tune(self) -> dict[str, Any]:
        self._run = self._built(tune=True)
        return self._checked()

    def _step(self) -> Tensor:
        return self._run(self._x)

    def _eager_results(self) -> tuple[Tensor, Tensor]:
        """In float32 and in fp16, a quarter of the batch at a time to save memory."""
        parts, exact_model = self._x.chunk(4), copy.deepcopy(self._model).float()
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            exact = torch.cat([exact_model(part.float()) for part in parts])
        return exact, torch.cat([self._model(part) for part in parts])

    def _built(self, tune: bool) -> Callable[[Tensor], Tensor]:
        if self._job.side in INT8_SIDES:
            return int8.quantize(self._model, self._samples, layout=INT8_SIDES[self._job.side], tune=tune)
        if self._job.side == OURS:
            return torch.compile(self._model, backend=pytorch.backend, options={"tune": True} if tune else None)
        from torch._inductor import config

        config.freezing = torch.backends.cudnn.benchmark = True
        return torch.compile(self._model, mode=self._job.peer_mode)

    def _plans(self) -> list[fe.ExecutionPlan]:
        if isinstance(self._run, int8.Int8Model):
            return self._run.plans(self._x)
        return pytorch.report(self._run, self._x).plans

    def _checked(self) -> dict[str, Any]:
        """A side is right if it is about as close to float32 as its yardstick is.

        For fp16 that is eager torch in fp16. For int8 it is the same packed model on the CPU's evaluator.
        """
        facts: dict[str, Any] = {}
        found, yardstick = self._run(self._x), self._yardstick
        error, allowed = relative_error(found, self._exact), relative_error(yardstick, self._exact[: len(yardstick)])
        slack = 3 if self._job.side == PEER else 1.5
        facts |= {"is_right": error <= slack * allowed, "error": error, "yardstick_error": allowed}
        facts["difference_from_yardstick"] = relative_error(found[: len(yardstick)], yardstick)
        facts["graph_breaks"] = sum(counters["graph_break"].values())
        if self._job.side != PEER:
            plans = self._plans()
            facts |= {"plans": len(plans), "launches": sum(len(plan.launches) for plan in plans)}
        if self._job.side == OURS:
            report = pytorch.report(self._run, self._x)
            facts["convolutions"] = sum(isinstance(module, _CONVOLUTIONS) for module in self._model.modules())
            facts["convolutions_on_tridnn"] = sum(placement.operator == "convolution" for placement in report.taken)
            facts["left_to_torch"] = [f"{placement.operator} in {placement.layer}" for placement in report.left]
        if isinstance(self._run, int8.Int8Model):
            facts |= int8_facts(self._model, self._run)
        return facts


def int8_facts(model: nn.Module, packed: int8.Int8Model) -> dict[str, Any]:
    """Dense convolutions have one group. They are counted in the float model, so that the report cannot omit one."""
    report = packed.report()
    dense = [name for name, module in model.named_modules() if isinstance(module, _CONVOLUTIONS) and module.groups == 1]
    in_int8 = {layer.name for layer in report.layers if layer.type == "int8"}
    in_float = [layer for layer in report.layers if layer.type != "int8"]
    return {
        "dense_convolutions": len(dense),
        "dense_convolutions_in_int8": len(in_int8.intersection(dense)),
        "left_in_float": [f"{layer.operator} in {layer.name}: {layer.reason}" for layer in in_float],
        "report_error": report.error,
    }


def _compile_candidates(plans: list[fe.ExecutionPlan]) -> None:
    """Do the part of tuning that needs no GPU."""
    for plan in plans:
        device, groups = plan.handle.description, plan.engine_config.groups
        programs = (program_for([g], [c], device) for g in groups for c in shortlist(survey(g, device).choices))
        precompile((launch for program in programs for launch in program.launches), device)
