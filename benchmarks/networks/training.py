"""A side that runs a network's forward and backward pass under bf16 autocast, checked against float64."""

import copy
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

from tridnn.frontend import pytorch

from .catalog import network
from .sides import OURS, PEER, Job, Side, compile_without_running

_SLACK = {OURS: 2, PEER: 4}
_MIB = 2**20


class TrainingSide(Side):
    def __init__(self, job: Job) -> None:
        torch.manual_seed(0)
        self._job, chosen = job, network(job.model)
        self._x = chosen.inputs(job.batch, job.size, job.device).float()
        self._model = _for_training(chosen.with_random_weights(self._x[:2]))
        self._dy: Tensor | None = None
        if job.side == PEER:
            from torch._functorch import config

            config.force_non_lazy_backward_lowering = torch.backends.cudnn.benchmark = True
            self._run = torch.compile(self._model, mode=job.peer_mode)
            compile_without_running(self._step)
        else:
            self._run = torch.compile(self._model, backend=pytorch.backend)
            self._step()
        self.release()

    def check(self) -> dict[str, Any]:
        """The errors are those of the parameter whose gradient does worst beside eager's."""
        found = self._step()
        facts: dict[str, Any] = {"repeats": all(map(torch.equal, found, self._step()))}
        errors = self._errors(found)
        worst = max(errors, key=lambda name: errors[name][0] / errors[name][1])
        error, allowed = errors[worst]
        facts |= {"error": error, "yardstick_error": allowed, "worst_parameter": worst}
        facts["is_right"] = all(own <= _SLACK[self._job.side] * eager for own, eager in errors.values())
        del found
        if self._x.is_cuda:
            torch.cuda.reset_peak_memory_stats()
            self._step()
            facts["peak_mib"] = torch.cuda.max_memory_allocated() // _MIB
        if self._job.side == OURS:
            with torch.autocast(self._x.device.type, torch.bfloat16):
                report = pytorch.training_report(self._run, self._x)
            facts |= {"plans": len(report.plans), "launches": sum(len(plan.launches) for plan in report.plans)}
            facts["left_to_torch"] = [f"{placement.operator} in {placement.layer}" for placement in report.left]
        self.release()
        return facts

    def _step(self) -> Sequence[Tensor]:
        return self._gradients(self._run, self._model, self._x)

    def _gradients(self, run: Callable[[Tensor], Tensor], model: nn.Module, x: Tensor) -> Sequence[Tensor]:
        """Autocast leaves float64 as it is."""
        with torch.enable_grad(), torch.autocast(x.device.type, torch.bfloat16):
            y = run(x)
        if self._dy is None:
            self._dy = torch.randn_like(y)
        return torch.autograd.grad(y, list(model.parameters()), self._dy.to(y.dtype))

    def _errors(self, found: Sequence[Tensor]) -> dict[str, tuple[float, float]]:
        """For each parameter, how far this gradient is from float64's, and how far eager's is."""
        # torch keeps cuDNN's choices per thread. Those made here, by heuristics, must not become the peer's.
        with torch.backends.cudnn.flags(enabled=True, benchmark=False), ThreadPoolExecutor(1) as thread:
            exact, eager = thread.submit(self._eager_gradients).result()
        names = [name for name, _ in self._model.named_parameters()]
        return {
            name: (float((own - right).norm()), float((usual - right).norm()) or torch.finfo().tiny)
            for name, own, usual, right in zip(names, found, eager, exact, strict=True)
        }

    def _eager_gradients(self) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        exact_model = copy.deepcopy(self._model).double()
        with torch.autograd.set_multithreading_enabled(False):
            exact = self._gradients(exact_model, exact_model, self._x.double())
            self.release()
            return exact, self._gradients(self._model, self._model, self._x)


def _for_training(model: nn.Module) -> nn.Module:
    """Nothing is dropped at random, so that the gradients can be compared."""
    from torchvision.ops import StochasticDepth

    for module in model.modules():
        if isinstance(module, nn.Dropout | StochasticDepth):
            module.p = 0.0
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 0.1
    return model.train()
