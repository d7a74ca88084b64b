"""`Graph`, the decorators, the torch functions, and answering to `import cudnn`."""

import pytest
import torch
import torch.nn.functional as F
from script import DEVICE
from small_graphs import FLOAT, Linear, poisoned, whole
from support.processes import python

from tridnn.frontend import cudnn

pytestmark = pytest.mark.usefixtures("handle")
_TYPES = {"io_data_type": torch.float32, "intermediate_data_type": FLOAT, "compute_data_type": FLOAT}


def _convolution(x, w, **options):
    with cudnn.Graph(**{"handle": "auto"} | _TYPES | options) as graph:
        y = graph.conv_fprop(image=x, weight=w, padding=[1, 1], stride=[1, 1], dilation=[1, 1], name="conv")
        graph.relu(y).set_output(True)
    return graph


@pytest.fixture
def operands():
    x, w = whole(2, 8, 5, 5), whole(4, 8, 3, 3).requires_grad_()
    return x, w, F.conv2d(x.double(), w.double(), padding=1).relu().float().detach()


def test_a_graph_called_with_arrays(operands):
    x, w, expected = operands
    assert torch.equal(
        _convolution(x, w, inputs=["conv::image", "conv::weight"], outputs=["relu.0::OUT_0"])(x, w), expected
    )
    graph = _convolution(x, w)
    graph.set_io_tuples([w, x], ["relu.0::OUT_0"])
    found = graph(w, x, handle=cudnn.create_handle())
    assert torch.equal(found, expected)
    assert found.is_contiguous(memory_format=torch.channels_last)


def test_a_graph_called_with_a_dict(operands):
    x, w, expected = operands
    graph, data = _convolution(x, w), {"conv::image": x, "conv::weight": w}
    assert graph(data) is data
    assert torch.equal(data["relu.0::OUT_0"], expected)
    with pytest.raises(RuntimeError, match="conv::weight is not in the dict"):
        graph({"conv::image": x})


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        (["conv::image"], "conv::weight is a real tensor"),
        (["conv::image", "conv::image"], "index 1 is repeated"),
        (["conv::Y"], "is virtual"),
        (["other"], "not in the graph"),
    ],
)
def test_a_wrong_order(operands, inputs, cause):
    with pytest.raises(ValueError, match=cause):
        _convolution(*operands[:2], inputs=inputs, outputs=["relu.0::OUT_0"])


def test_an_order_with_an_unused_input_and_a_shared_name():
    with cudnn.Graph(handle="auto", **_TYPES) as graph:
        x, unused = graph.tensor([8], name="x"), graph.tensor([2])
        graph.neg(x).set_output(True).set_name("x")
    graph.set_io_tuples(["x", unused], ["x"])
    assert torch.equal(graph(values := whole(8), whole(2)), -values)


def test_what_a_graph_does_not_allow(operands):
    x, w, _ = operands
    graph = _convolution(x, w, handle=None)
    with pytest.raises(RuntimeError, match="no handle"):
        graph({"conv::image": x, "conv::weight": w})
    with pytest.raises(RuntimeError, match="build_plans is not allowed"):
        graph.build_plans()
    with pytest.raises(RuntimeError, match="only once"), graph:
        pass
    with pytest.raises(ValueError, match="'conv' is used already"):
        graph.relu(x, name="conv")


def test_jit_over_a_graph_cache():
    recorded = []

    @cudnn.jit(heur_modes=[cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    @cudnn.graph_cache(key_fn=len, maxsize=2)
    def negation(x):
        recorded.append(len(x))
        with cudnn.graph(cudnn.create_handle(), io_data_type=FLOAT) as (g, _):
            tensor = g.tensor(x.shape, x.stride())
            return g, [tensor, g.neg(tensor).set_output(True)]

    for count in (4, 5, 4, 6, 5, 4):
        x, y = whole(count), poisoned(count)
        g, uids = negation(x)
        g.execute(dict(zip(uids, (x, y), strict=True)), 0)
        assert torch.equal(y, -x)
    assert recorded == [4, 5, 6, 4]
    assert negation.__wrapped__(x)[0] is g


def _check_both_passes(function, reference, operands, tolerance):
    exact = [x.detach().double().requires_grad_() for x in operands]
    found, expected = function(*(x.requires_grad_() for x in operands)), reference(*exact)
    dy = torch.randn_like(found)
    pairs = (found, *torch.autograd.grad(found, operands, dy)), (expected, *torch.autograd.grad(expected, exact, dy))
    for own, right in zip(*pairs, strict=True):
        torch.testing.assert_close(own.double(), right, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_experimental_attention(is_compiled):
    def attention(q, k, v):
        sdpa = cudnn.experimental.ops.scaled_dot_product_attention
        return sdpa(q, k, v, is_causal=True, enable_gqa=True, left_bound=5)

    band = torch.ones(12, 12, dtype=torch.bool, device=DEVICE).tril().triu(-4)
    _check_both_passes(
        torch.compile(attention, backend="aot_eager", fullgraph=True) if is_compiled else attention,
        lambda *operands: F.scaled_dot_product_attention(*operands, band, enable_gqa=True),
        [torch.randn(1, heads, 12, 16, dtype=torch.half, device=DEVICE) for heads in (4, 2, 2)],
        5e-3,
    )


def test_the_experimental_attention_on_packed_sequences():
    tokens, lengths = torch.randn(2 * 6, 2, 8, device=DEVICE), torch.tensor([4, 6], dtype=torch.int32, device=DEVICE)
    x, starts = tokens.view(2, 6, 2, 8).transpose(1, 2), F.pad(lengths.cumsum(0), (1, 0)).int() * 16
    sdpa = cudnn.experimental.ops.scaled_dot_product_attention
    found = sdpa(
        x[:, :, :3].contiguous(), x, x, seq_len_q=lengths * 0 + 3, seq_len_kv=lengths, cumulative_seq_len_kv=starts
    )
    for sample, keys in enumerate(tokens[:10].transpose(0, 1).double().split([4, 6], 1)):
        expected = F.scaled_dot_product_attention(x[sample, :, :3].double(), keys, keys)
        torch.testing.assert_close(found[sample], expected.float())
    keys = x.detach().requires_grad_()
    sdpa(x, keys, keys, cumulative_seq_len_kv=starts).sum().backward()
    assert keys.grad.transpose(1, 2).flatten(0, 1).flatten(1).any(1).tolist() == [True] * 10 + [False] * 2
    with pytest.raises(NotImplementedError, match="no dropout"):
        sdpa(x, x, x, dropout_p=0.1)


def test_the_causal_convolution(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    _check_both_passes(
        lambda *operands: cudnn.ops.causal_conv1d(*operands, activation="silu"),
        lambda x, w, bias: F.silu(F.conv1d(x, w[:, None], bias, padding=3, groups=8)[..., :10]),
        [torch.randn(dim, device=DEVICE) for dim in ((2, 8, 10), (8, 4), (8,))],
        1e-4,
    )


_IMPORTS = """
import subprocess, sys
import cudnn
from cudnn.datatypes import is_torch_available
from cudnn.experimental.ops.sdpa import scaled_dot_product_attention
from cudnn.ops.causal_conv1d import causal_conv1d
from cudnn._compiled_module import convolution_mode
print(cudnn.__name__, cudnn.wrapper.Graph is cudnn.Graph, __name__, sys.argv[1:])
sys.exit(subprocess.call([sys.executable, "-c", "import cudnn.wrapper; exit(3 if cudnn.install else 0)"]))
"""


@pytest.mark.parametrize("command", [["script.py"], ["-m", "script"]], ids=" ".join)
def test_a_script_runs_unchanged(tmp_path, command):
    (tmp_path / "script.py").write_text(_IMPORTS)
    done = python("-m", "tridnn.frontend.cudnn", *command, "-m", "--help", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (3, "tridnn.frontend.cudnn True __main__ ['-m', '--help']\n"), done.stderr


def test_a_graph_can_be_saved_from_its_wrapper(operands):
    with cudnn.Graph(**_TYPES | {"io_data_type": torch.half}) as graph:
        a, b = graph.tensor([1, 32, 16], uid=1), graph.tensor([1, 16, 16], uid=2)
        graph.relu(graph.matmul(a, b)).set_output(True).set_uid(3)
    (loaded := cudnn.pygraph()).deserialize(graph.serialize())
    Linear().check(loaded)
