"""A program for cuDNN's Python interface, which runs unchanged on either library.

python examples/either_library.py                             # NVIDIA's
python -m tridnn.frontend.cudnn examples/either_library.py    # tridnn's
"""

from typing import Any

import cudnn
import torch
import torch.nn.functional as F

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def new_graph() -> Any:
    half, single = cudnn.data_type.HALF, cudnn.data_type.FLOAT
    return cudnn.pygraph(io_data_type=half, intermediate_data_type=single, compute_data_type=single)


def run(g: Any, inputs: dict[Any, torch.Tensor], output: Any) -> torch.Tensor:
    output.set_output(True)
    g.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    result = torch.empty_strided(output.get_dim(), output.get_stride(), dtype=torch.float16, device=DEVICE)
    workspace = torch.empty(g.get_workspace_size(), dtype=torch.uint8, device=DEVICE)
    g.execute(inputs | {output: result}, workspace)
    return result.double()


def convolution() -> None:
    images = torch.randn(8, 64, 28, 28).to(DEVICE, torch.float16, memory_format=torch.channels_last)
    weights = torch.randn(128, 64, 3, 3).to(DEVICE, torch.float16, memory_format=torch.channels_last)

    g = new_graph()
    x, w = (g.tensor(dim=array.shape, stride=array.stride()) for array in (images, weights))
    y = g.relu(g.conv_fprop(x, w, padding=[1, 1], stride=[1, 1], dilation=[1, 1]))

    expected = F.conv2d(images.double(), weights.double(), padding=1).relu()
    torch.testing.assert_close(run(g, {x: images, w: weights}, y), expected, rtol=1e-3, atol=1e-3)


def attention() -> None:
    query, key, value = (torch.randn(2, 4, 128, 64).to(DEVICE, torch.float16) for _ in range(3))

    g = new_graph()
    q, k, v = (g.tensor(dim=array.shape, stride=array.stride()) for array in (query, key, value))
    o, _ = g.sdpa(q, k, v, attn_scale=64**-0.5, use_causal_mask=True, generate_stats=False)
    o.set_dim(query.shape).set_stride(query.stride())

    expected = F.scaled_dot_product_attention(query.double(), key.double(), value.double(), is_causal=True)
    torch.testing.assert_close(run(g, {q: query, k: key, v: value}, o), expected, rtol=2e-3, atol=2e-3)


if __name__ == "__main__":
    convolution()
    attention()
    print(f"Both results of {cudnn.__name__} {cudnn.__version__} match torch.")
