"""Spell a workload with the builders, one operation to a call, and check its plans against given values."""

import itertools

import torch
import torch.nn.functional as F
from support.graphs import (
    Buffer,
    assert_matches,
    conv_desc,
    graph_of,
    operation,
    plans_of,
    pointwise,
    random,
    reference_conv,
    tensor,
    uses_tf32,
)

import tridnn.frontend as fe

HALF, BFLOAT16, FLOAT, DOUBLE = torch.float16, torch.bfloat16, torch.float32, torch.float64
INT8, INT32, INT64, BOOLEAN = torch.int8, torch.int32, torch.int64, torch.bool
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
SCALAR = [1, 1, 1, 1]
SAME = {"pre": [1, 1]}
"""The geometry with which a 3x3 filter keeps the image's size."""


def channel(shape):
    return [1, shape[1], *[1] * (len(shape) - 2)]


def fractions(shape, steps=32):
    """Multiples of 1 / steps in [-1, 1].

    FLOAT holds their sums of products exactly, in any order, so a reference knows each value that a graph rounds.
    """
    return torch.randint(-steps, steps + 1, shape).double() / steps


def rounded(exact, dtype):
    """What a tensor of this float type holds. FP8 saturates."""
    largest = torch.finfo(dtype).max
    return exact.clamp(-largest, largest).to(dtype).double()


def reference_dgrad(dy, w, dx_shape, **geometry):
    x = torch.zeros(dx_shape, dtype=DOUBLE, requires_grad=True)
    return torch.autograd.grad(reference_conv(x, w, **geometry), x, dy)[0]


def reference_wgrad(x, dy, dw_shape, **geometry):
    w = torch.zeros(dw_shape, dtype=DOUBLE, requires_grad=True)
    return torch.autograd.grad(reference_conv(x, w, **geometry), w, dy)[0]


def per_channel_sum(values):
    return values.sum([0, 2, 3], keepdim=True)


def largest_magnitude(values):
    return values.abs().max().reshape(SCALAR)


class Workload:
    """A graph in the making, and its inputs' values: `workload[desc]` gives them in float64.

    Tensors take the workload's type, layout and setters unless told otherwise. The methods that add an operation
    return its output.
    """

    def __init__(self, handle, dtype=HALF, layout="nhwc", virtual_type=FLOAT, alignment=16, **setters):
        self.handle, self.dtype, self.layout, self.virtual_type = handle, dtype, layout, virtual_type
        self.setters = {"alignment": alignment, **setters}
        self.operations, self.values = [], {}
        self._virtual_ids = itertools.count(1000)

    def __getitem__(self, desc):
        return torch.as_tensor(self.values[desc], dtype=DOUBLE)

    def tensor(self, uid, shape, dtype=None, layout=None, **setters):
        setters = self.setters | setters
        vectors = setters.pop("vector_count_and_dimension", None)
        desc = tensor(uid, list(shape), dtype or self.dtype, layout or self.layout, **setters)
        if vectors:
            return fe.TensorBuilder().clone_from(desc, uid).set_vector_count_and_dimension(*vectors).build()
        return desc

    def input(self, uid, shape, dtype=None, values=None, **setters):
        """By default floats are `fractions`, coarse enough for FP8 to hold, and integers span their type."""
        dtype = dtype or self.dtype
        if values is None and dtype.is_floating_point:
            values = fractions(shape, 8 if dtype.itemsize == 1 else 32)
        desc = self.tensor(uid, shape, dtype, **setters)
        self.values[desc] = random(shape, dtype) if values is None else values.to(dtype)
        return desc

    def device_scalar(self, uid, value, dtype=FLOAT, rank=4):
        return self.input(uid, [1] * rank, dtype, torch.full([1] * rank, value))

    def by_value(self, uid, value, dtype=FLOAT):
        desc = self.tensor(uid, SCALAR, dtype, by_value=True)
        self.values[desc] = value
        return desc

    def virtual(self, shape, dtype=None, **setters):
        return self.tensor(next(self._virtual_ids), shape, dtype or self.virtual_type, virtual=True, **setters)

    def add(self, kind, **setters):
        return self._added(operation(kind, **setters))

    def conv(self, x, w, y, **geometry):
        desc = conv_desc(w.data_type.dtype, **geometry)
        return self.add("CONVOLUTION_FORWARD", x_desc=x, w_desc=w, y_desc=y, c_desc=desc, alpha=1.0, beta=0.0)

    def dgrad(self, dy, w, dx, **geometry):
        desc = conv_desc(w.data_type.dtype, **geometry)
        return self.add("CONVOLUTION_BACKWARD_DATA", dy_desc=dy, w_desc=w, dx_desc=dx, c_desc=desc)

    def wgrad(self, x, dy, dw, **geometry):
        desc = conv_desc(x.data_type.dtype, **geometry)
        return self.add("CONVOLUTION_BACKWARD_FILTER", x_desc=x, dy_desc=dy, dw_desc=dw, c_desc=desc)

    def matmul(self, a, b, c):
        desc = fe.MatMulDescBuilder().set_compute_type(INT32 if a.data_type.dtype == INT8 else FLOAT).build()
        return self.add("MATMUL", a_mat_desc=a, b_mat_desc=b, c_mat_desc=c, matmul_desc=desc)

    def pointwise(self, mode, x, b=None, t=None, into=None, **attributes):
        """Writes a virtual tensor of x's shape unless given `into`. For a backward mode, b is dy."""
        return self._added(pointwise(mode, into or self.virtual(x.shape), x, b, t, **attributes))

    def reduce(self, mode, x, y):
        desc = fe.ReductionDescBuilder().set_compute_type(FLOAT).set_reduction_op(fe.ReductionMode[mode]).build()
        return self.add("REDUCTION", x_desc=x, y_desc=y, reduction_desc=desc)

    def scale_and_bias(self, x, scale, bias, into=None):
        return self.pointwise("ADD", self.pointwise("MUL", x, scale), bias, into=into)

    def outside_rows(self, like, top, bottom):
        """A virtual mask, true before row `top` and after row `bottom`. The bounds are INT32 scalars on the device."""
        row = self.pointwise("GEN_INDEX", like, axis=2, into=self.virtual(like.shape, INT32))
        above, below, mask = (self.virtual(like.shape, BOOLEAN) for _ in range(3))
        self.pointwise("CMP_LT", row, self.device_scalar("t", top, INT32), into=above)
        self.pointwise("CMP_GT", row, self.device_scalar("u", bottom, INT32), into=below)
        return self.pointwise("LOGICAL_OR", above, below, into=mask, compute_type=BOOLEAN)

    def graph(self):
        return graph_of(self.handle, *self.operations)

    def plans(self):
        return plans_of(self.graph())

    def buffers(self, shift=0):
        """Fresh memory for each tensor that needs some, `shift` elements off alignment. Outputs start as poison."""
        graph, device = self.graph(), self.handle.device
        stored = [desc for desc in (*graph.inputs, *graph.outputs) if not desc.is_by_value]
        return {desc: Buffer(desc, device, self.values.get(desc), shift) for desc in stored}

    def run(self, plan, buffers=None):
        """Execute as C++ callers do, with parallel arrays of ids and data. Returns the outputs by descriptor."""
        buffers = buffers or self.buffers()
        data = {desc.id: buffer.data for desc, buffer in buffers.items()}
        data |= {desc.id: value for desc, value in self.values.items() if desc.is_by_value}
        workspace = Buffer(tensor(0, [max(1, plan.workspace_size)], torch.uint8), self.handle.device)
        pack = fe.VariantPackBuilder().set_uids(list(data)).set_data_pointers(list(data.values()))
        plan.execute(pack.set_workspace_pointer(workspace.data).build())
        workspace.values()
        return {desc: buffers[desc].values() for desc in self.graph().outputs}

    def verify(self, plan, expected, buffers=None):
        results = self.run(plan, buffers)
        assert results.keys() == expected.keys()
        for desc, exact in expected.items():
            assert_matches(results[desc], exact, uses_tf32(plan), f"{desc.name} by {plan.engine_config.describe()}")

    def check(self, expected):
        """Verify a plan of each engine."""
        for plan in self.plans():
            self.verify(plan, expected)

    def _added(self, new):
        self.operations.append(new)
        return new.output_tensor


def outside_rows(shape, top, bottom):
    """The values of `Workload.outside_rows`."""
    mask = torch.ones(shape, dtype=BOOLEAN)
    mask[:, :, top : bottom + 1] = False
    return mask


class BatchNorm:
    """A training step on HALF data with FLOAT statistics. `forward` or `backward` adds it and gives torch's results."""

    EPSILON, DECAY = 1e-3, 0.1

    def __init__(self, handle, shape):
        self.work = work = Workload(handle)
        self.shape, self.channel = shape, channel(shape)
        self.x = work.input("x", shape, values=2 * random(shape, DOUBLE) + 3 * fractions(self.channel))
        self.scale = work.input("s", self.channel, FLOAT)
        self.epsilon = work.by_value("e", self.EPSILON, DOUBLE)
        variance, self.mean = torch.var_mean(work[self.x], [0, 2, 3], correction=0, keepdim=True)
        self.inverse = (variance + self.EPSILON).rsqrt()

    def forward(self):
        work = self.work
        bias, y = work.input("b", self.channel, FLOAT), work.tensor("y", self.shape)
        self.previous = [work.input(uid, self.channel, FLOAT, torch.rand(self.channel) + 0.5) for uid in "mv"]
        self.next = [work.tensor(uid, self.channel, FLOAT) for uid in "MV"]
        saved = [work.tensor(uid, self.channel, FLOAT) for uid in "ai"]
        builder = self._builder("NORM_FORWARD", saved).set_norm_fwd_phase(fe.NormFwdPhase.TRAINING)
        builder.set_scale_and_bias(self.scale, bias).set_y_desc(y)
        builder.set_prev_running_mean_and_var(*self.previous).set_next_running_mean_and_var(*self.next)
        work.operations.append(builder.set_exp_decay_factor_tensor(work.by_value("f", self.DECAY, DOUBLE)).build())

        running = [work[desc] for desc in self.previous]  # torch updates these copies in place
        flat = [values.view(-1) for values in (*running, work[self.scale], work[bias])]
        exact = F.batch_norm(work[self.x], *flat, training=True, momentum=self.DECAY, eps=self.EPSILON)
        return dict(zip([y, *saved, *self.next], [exact, self.mean, self.inverse, *running], strict=True))

    def backward(self):
        work = self.work
        dy, dx = work.input("g", self.shape), work.tensor("X", self.shape)
        saved = [work.input("a", self.channel, FLOAT, self.mean), work.input("i", self.channel, FLOAT, self.inverse)]
        d_scale, d_bias = (work.tensor(uid, self.channel, FLOAT) for uid in "SB")
        builder = self._builder("NORM_BACKWARD", saved).set_scale(self.scale).set_dy_desc(dy).set_dx_desc(dx)
        work.operations.append(builder.set_d_scale_and_d_bias(d_scale, d_bias).build())

        leaves = [work[self.x], work[self.scale], torch.zeros(self.channel, dtype=DOUBLE)]
        x, scale, bias = (leaf.requires_grad_() for leaf in leaves)
        y = F.batch_norm(x, None, None, scale.view(-1), bias.view(-1), training=True, eps=self.EPSILON)
        return dict(zip([dx, d_scale, d_bias], torch.autograd.grad(y, leaves, work[dy]), strict=True))

    def _builder(self, kind, saved):
        builder = fe.OperationBuilder(fe.OperationType[kind]).set_normalization_mode(fe.NormMode.BATCH_NORM)
        return builder.set_x_desc(self.x).set_epsilon_tensor(self.epsilon).set_saved_mean_and_inv_var(*saved)
