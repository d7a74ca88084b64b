"""One way to run one network at one batch size: built, checked against eager torch, and timed."""

import copy
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import tridnn.frontend as fe
from tridnn.frontend import int8, pytorch
from tridnn.frontend.search.timing import microseconds
from tridnn.frontend.search.tuning import shortlist
from tridnn.ops.runtime.compiler import precompile
from tridnn.ops.selection import program_for, survey

OURS, PEER = "tridnn", "inductor"
INT8_SIDES = {"int8 x32": "x32", "int8 nhwc": "nhwc"}
_SAMPLES = 5
_CALIBRATION_IMAGES, _EVALUATED_IMAGES = 16, 2


@dataclass(frozen=True)
class Job:
    model: str
    batch: int
    side: str
    size: int
    device: str
    tune: bool
    peer_mode: str

    def __str__(self) -> str:
        return f"{self.model}, batch {self.batch}, {self.side}"


def random_network(name: str, images: Tensor) -> torch.nn.Module:
    """With weights that keep every layer's values in range, and let every layer count in the result."""
    import torchvision

    model = torchvision.models.get_model(name).to(images.device, memory_format=torch.channels_last).eval()
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.train().momentum = 1.0
            module.weight.uniform_(0.25, 0.75)
            module.bias.uniform_(0, 0.5)
        if isinstance(scale := getattr(module, "layer_scale", None), Tensor):
            scale.uniform_(0.1, 0.5)
    model(images)  # sets the running statistics
    return model.eval()


def relative_error(found: Tensor, exact: Tensor) -> float:
    return float((found.double() - exact.double()).norm() / exact.double().norm())


class Side:
    """Making one compiles, and may run beside others. `tune` and `time` need the device to themselves."""

    def __init__(self, job: Job) -> None:
        torch.manual_seed(0)
        self._job, self._timer = job, ThreadPoolExecutor(1)
        images = torch.randn(_CALIBRATION_IMAGES + job.batch, 3, job.size, job.size, device=job.device).half()
        images = images.contiguous(memory_format=torch.channels_last)
        self._samples, self._x = images[:_CALIBRATION_IMAGES], images[_CALIBRATION_IMAGES:].clone()
        self._model = random_network(job.model, self._samples.float()).half()
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            self._exact = copy.deepcopy(self._model).float()(self._x.float())
        self._run = self._built(tune=False)
        self.facts = self._checked()
        if job.tune and job.side != PEER:
            _compile_candidates(self._plans())

    def tune(self) -> dict[str, Any]:
        self._run = self._built(tune=True)
        return self._checked()

    def time(self) -> float:
        """Microseconds per call, replayed from a CUDA graph.

        torch keeps cudnn.benchmark's choices per thread. A new one makes them again, now that nothing else is running.
        """
        run = torch.no_grad()(lambda _: self._run(self._x))
        return self._timer.submit(microseconds, [run], self._x.device, _SAMPLES).result()[0]

    def _built(self, tune: bool) -> Callable[[Tensor], Tensor]:
        if self._job.side in INT8_SIDES:
            return int8.quantize(self._model, self._samples, layout=INT8_SIDES[self._job.side], tune=tune)
        if self._job.side == OURS:
            return torch.compile(self._model, backend=pytorch.backend, options={"tune": tune}, fullgraph=True)
        from torch._inductor import config

        config.freezing = torch.backends.cudnn.benchmark = True
        return torch.compile(self._model, mode=self._job.peer_mode, fullgraph=True)

    def _plans(self) -> list[fe.ExecutionPlan]:
        if isinstance(self._run, int8.Int8Model):
            return [self._run.plan(self._x)]
        return pytorch.report(self._run, self._x).plans

    def _checked(self) -> dict[str, Any]:
        """A side is right if it is about as close to float32 as its yardstick is.

        For fp16 that is eager torch in fp16. For int8 it is the same packed model on the CPU's evaluator.
        """
        facts: dict[str, Any] = {}
        if isinstance(self._run, int8.Int8Model):
            yardstick = copy.deepcopy(self._run).cpu()(self._x[:_EVALUATED_IMAGES].cpu()).to(self._x.device)
        else:
            yardstick = self._model(self._x)
        found = self._run(self._x)
        error, allowed = relative_error(found, self._exact), relative_error(yardstick, self._exact[: len(yardstick)])
        slack = 3 if self._job.side == PEER else 1.5
        facts |= {"is_right": error <= slack * allowed, "error": error, "yardstick_error": allowed}
        facts["difference_from_yardstick"] = relative_error(found[: len(yardstick)], yardstick)
        if self._job.side != PEER:
            plans = self._plans()
            facts |= {"plans": len(plans), "launches": sum(len(plan.launches) for plan in plans)}
        if self._job.side == OURS:
            report = pytorch.report(self._run, self._x)
            facts["convolutions"] = sum(isinstance(module, torch.nn.Conv2d) for module in self._model.modules())
            facts["convolutions_on_tridnn"] = sum(placement.operator == "convolution" for placement in report.taken)
            facts["left_to_torch"] = [f"{placement.operator} in {placement.layer}" for placement in report.left]
        return facts


def _compile_candidates(plans: list[fe.ExecutionPlan]) -> None:
    """Do the part of tuning that needs no GPU."""
    for plan in plans:
        device, groups = plan.handle.description, plan.engine_config.groups
        programs = (program_for([g], [c], device) for g in groups for c in shortlist(survey(g, device).choices))
        precompile((launch for program in programs for launch in program.launches), device)
