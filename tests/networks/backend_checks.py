"""Compile with tridnn's backend, and compare with eager torch."""

import torch

from tridnn.frontend import pytorch


def compiled(model, **options):
    return torch.compile(model, backend=pytorch.backend, fullgraph=True, **options)


def check(model, *inputs, **options):
    """Compares values, types and strides with eager torch's, and returns the report."""
    ours = compiled(model, **options)
    torch.testing.assert_close(ours(*inputs), model(*inputs), check_stride=True, equal_nan=True)
    return pytorch.report(ours, *inputs)


def groups_of(report):
    return [group for plan in report.plans for group in plan.engine_config.groups]


def on_activations(report):
    """The groups, without those that read weights alone, which share a launch."""
    return [group for group in groups_of(report) if not all(tensor.is_weight for tensor in group.inputs)]


def operators(placements):
    return [placement.operator for placement in placements]
