"""What `execute` checks, what it accepts, and `prepare`."""

import pickle

import pytest
import torch
from support.graphs import Buffer, assert_matches, conv, graph_of, pointwise, random, reference_conv, tensor, virtual

import tridnn.frontend as fe
from tridnn import layouts

HALF, SHAPE = torch.float16, [2, 16, 5, 5]


class Job:
    """y = conv(conv(x, w), w) * s + z + b, which needs a workspace."""

    def __init__(self, handle, alignment=None):
        aligned = {"alignment": alignment} if alignment else {}
        self.x, self.z, self.y = (tensor(uid, SHAPE, HALF, "nhwc", **aligned) for uid in "xzy")
        w, b, s = (
            tensor("w", [16, 16, 3, 3], HALF, "nhwc"),
            tensor("b", [1, 16, 1, 1]),
            tensor("s", [1] * 4, by_value=True),
        )
        between, c, scaled, added = virtual("m", SHAPE, HALF, "nhwc"), *(virtual(uid, SHAPE) for uid in "cde")
        operations = [
            conv(self.x, w, between, pre=[1, 1]),
            conv(between, w, c, pre=[1, 1]),
            pointwise("MUL", scaled, c, s),
            pointwise("ADD", added, scaled, self.z),
            pointwise("ADD", self.y, added, b),
        ]
        self.plan, self.device = graph_of(handle, *operations).plan(), handle.device
        self.values = {
            chr(d.id): torch.randint(-1, 2, d.dim).to(d.data_type.dtype) for d in (self.x, w, self.z, b, self.y)
        }
        self.data = {
            chr(d.id): Buffer(d, self.device, self.values[chr(d.id)]).data for d in (self.x, w, self.z, b, self.y)
        }
        self.data["s"] = 0.5
        twice = reference_conv(
            reference_conv(self.values["x"], self.values["w"], pre=[1, 1]), self.values["w"], pre=[1, 1]
        )
        self.exact = twice * 0.5 + self.values["z"] + self.values["b"]

    def execute(self, workspace=None, **changes):
        data = {uid: value for uid, value in (self.data | changes).items() if value is not None}
        pack = fe.VariantPackBuilder().set_uids(list(data)).set_data_pointers(list(data.values()))
        self.plan.execute(pack.set_workspace_pointer(workspace).build())
        return data["y"].cpu()

    def shifted(self, name):
        """The same values, one element off alignment."""
        return Buffer(getattr(self, name), self.device, self.values[name], shift=1)


REFUSALS = {
    "tensor 'w' is not bound": lambda job: {"w": None},
    "tensor 'q' is bound, but the graph has no such id": lambda job: {"q": job.data["x"]},
    "tensor 'm' is bound, but it is virtual": lambda job: {"m": job.data["x"]},
    "tensor 'x' is on device meta": lambda job: {"x": job.data["x"].to("meta")},
    "tensor 'x' has dtype torch.float32, expected torch.float16": lambda job: {"x": job.data["x"].float()},
    r"tensor 'x' has shape \[1, 16, 5, 5\], expected \[2, 16, 5, 5\]": lambda job: {"x": job.data["x"][:1]},
    r"tensor 'z' has strides \[400, 25, 5, 1\], expected \[400, 1, 80, 16\]": lambda job: {
        "z": job.data["z"].contiguous()
    },
    r"tensor 'b' has shape \[15\]": lambda job: {"b": job.data["b"].flatten()[:15]},
    "tensor 'b' is a float": lambda job: {"b": 1.0},
    "tensor 'b' is a sparse": lambda job: {"b": job.data["b"].to_sparse()},
    "by-value tensor 's' is a str": lambda job: {"s": "0.5"},
    "aligned to 2 bytes, expected its declared alignment of 32": lambda job: {"z": job.shifted("z").data},
    "workspace has 1599 bytes, expected 1600": lambda job: {
        "workspace": torch.empty(1599, dtype=torch.uint8, device=job.device)
    },
    "workspace is a int": lambda job: {"workspace": 0},
    "workspace overlaps tensor 'z'": lambda job: {"workspace": job.data["z"].permute(0, 2, 3, 1)},
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_refused_call_leaves_the_output_untouched(handle, message):
    job = Job(handle, alignment=32)
    with pytest.raises(fe.BadParamError, match=message):
        job.execute(**REFUSALS[message](job))
    assert torch.equal(job.data["y"].cpu(), job.values["y"])


def test_size_one_axes_flat_buffers_and_parameters_are_accepted(any_handle):
    job = Job(any_handle)
    flat, bias = job.data["x"].permute(0, 2, 3, 1).flatten(), job.data["b"].as_strided([16, 1], [1, 77])
    assert_matches(job.execute(x=flat, b=bias, w=torch.nn.Parameter(job.data["w"]), s=torch.tensor(0.5)), job.exact)


@pytest.mark.parametrize("alignment", [None, 2])
def test_unaligned_tensors_run(handle, alignment):
    job = Job(handle, alignment)
    x, z, y = (job.shifted(name) for name in "xzy")
    job.execute(x=x.data, z=z.data, y=y.data)
    assert_matches(y.values(), job.exact)


def test_a_plan_keeps_nothing_from_one_call_to_the_next(handle):
    job = Job(handle)
    workspace = torch.full([job.plan.workspace_size], 0x7F, dtype=torch.uint8, device=handle.device)
    job.execute(workspace, s=3.0, x=job.data["z"], y=torch.empty_like(job.data["y"]))
    assert_matches(job.execute(workspace), job.exact)


@pytest.mark.parametrize("replaced", ["z", "x"])
def test_an_output_may_replace_a_residual_or_an_input_that_is_done_with(any_handle, replaced):
    job = Job(any_handle)
    assert_matches(job.execute(y=job.data[replaced]), job.exact)


def test_unsafe_overlaps_are_refused(handle):
    x, y, other = (tensor(uid, SHAPE, HALF) for uid in "xyo")
    data, weights = torch.ones(801, dtype=HALF, device=handle.device), torch.ones(256, dtype=HALF, device=handle.device)
    first, second = data[:800], data[1:]
    with pytest.raises(fe.BadParamError, match="ConvFwd would read while it is being overwritten"):
        graph_of(handle, conv(x, tensor("w", [16, 16, 1, 1], HALF), y)).plan()({x: first, "w": weights, y: first})
    with pytest.raises(fe.BadParamError, match="EXP would read while it is being overwritten"):
        graph_of(handle, pointwise("EXP", y, x)).plan()({x: first, y: second})
    both = graph_of(handle, pointwise("EXP", y, x), pointwise("LOG", other, x)).plan()
    with pytest.raises(fe.BadParamError, match=r"nothing in the graph says whether LOG\(tensor 'x'\)"):
        both({x: first, y: first})
    with pytest.raises(fe.BadParamError, match="which is written too"):
        both({x: first.clone(), y: first, other: second})
    assert (data == 1).all()


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_channel_slices_of_one_buffer_do_not_count_as_overlapping(handle, memory_format):
    features = random([2, 48, 5, 5], HALF).to(handle.device, memory_format=memory_format)
    weights, before = random([16, 32, 3, 3], HALF).to(handle.device), features.cpu().clone()
    g = fe.GraphBuilder()
    x, w = g.input_like(features[:, :32]), g.input_like(weights)
    y = x.conv(w, padding=1).output(stride=features.stride())
    g.build().plan()({x: features[:, :32], w: weights, y: features[:, 32:]})
    assert torch.equal(features[:, :32].cpu(), before[:, :32])
    assert_matches(features[:, 32:].cpu(), reference_conv(before[:, :32], weights.cpu(), pre=[1, 1]))


def test_beta_needs_its_output_bound(handle):
    x, w, y = tensor("x", [1, 1, 4]), tensor("w", [1, 1, 1]), tensor("y", [1, 1, 4])
    ones = torch.ones(4, device=handle.device)
    with pytest.raises(fe.BadParamError, match="tensor 'y' is not bound, but beta"):
        graph_of(handle, conv(x, w, y, beta=1)).plan()({x: ones, w: ones[:1]})


def test_prepare_packs_once_and_keeps_its_own_copy(handle):
    images, weights, bias = random([1, 64, 5, 5], torch.int8), random([32, 64, 3, 3], torch.int8), torch.randn(32)
    exact = reference_conv(images, weights) + bias.view(-1, 1, 1)
    images = layouts.to_vect_c(images, 32).to(handle.device)
    weights = layouts.reorder_filter_int8x32(layouts.to_vect_c(weights, 32)).to(handle.device)
    bias = layouts.reorder_bias_int8x32(bias).to(handle.device)
    g = fe.GraphBuilder()
    x, w, b = g.input_like(images, vectorized=True), *(g.input_like(t, reordered=True) for t in (weights, bias))
    y = x.conv(w, b).output(torch.float32, lanes=1)
    plan = g.build().plan()
    prepared = plan.prepare({w: weights}).prepare({b: bias})
    assert (len(plan.launches), plan.workspace_size) == (2, weights.numel())
    assert (len(prepared.launches), prepared.workspace_size) == (1, 0)
    assert "prepared pointwise_" in prepared.explain()
    assert_matches(plan({x: images, w: weights, b: bias})[y].cpu(), exact)

    weights.zero_()
    bias.zero_()
    assert not plan({x: images, w: weights, b: bias})[y].any()
    for held in (prepared, pickle.loads(pickle.dumps(prepared))):
        assert_matches(held({x: images})[y].cpu(), exact)
    with pytest.raises(fe.BadParamError, match="the plan was prepared with it"):
        prepared({x: images, w: weights})
    with pytest.raises(fe.BadParamError, match="cannot be prepared"):
        prepared.prepare({y: images})


def test_prepare_runs_whole_groups_that_depend_on_constants_alone(any_handle):
    job = Job(any_handle)
    prepared = job.plan.prepare({name: job.data[name] for name in "xws"})
    assert prepared.workspace_size == 0
    assert_matches(prepared({name: job.data[name] for name in "zb"})["y"].cpu(), job.exact)


def test_a_call_that_passed_does_not_excuse_another_at_the_same_addresses(handle):
    g, values = fe.GraphBuilder(handle), torch.ones(4, 4, device=handle.device)
    x, out = g.input_like(values), torch.empty_like(values)
    y = (x @ x).output()
    plan = g.build().plan()
    for _ in range(2):
        assert plan({x: values, y: out})[y].eq(4).all()
    changes = {"strides": values.T, "dtype": values.view(torch.int32), "shape": values[:3], "shares memory": out}
    for cause, changed in changes.items():
        with pytest.raises(fe.BadParamError, match=cause):
            plan({x: changed, y: out})
    values.t_()
    with pytest.raises(fe.BadParamError, match="strides"):
        plan({x: values, y: out})
