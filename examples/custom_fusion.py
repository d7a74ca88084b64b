"""A custom fusion as one kernel, in layouts that cuDNN's runtime fusion does not take.

A bfloat16 NCHW image is normalised as it is loaded and then convolved. The result goes through a snake activation,
x + sin(ax)^2 / a, and is stored twice: as channels-last bfloat16, and quantised to int8 in NCHW_VECT_C.
"""

import torch
import torch.nn.functional as F

import tridnn.frontend as fe
from tridnn import layouts

device = fe.Handle().device
images = torch.rand(2, 16, 20, 20, device=device).bfloat16()
weights = (torch.randn(32, 16, 3, 3) / 12).to(device, torch.bfloat16, memory_format=torch.channels_last)
means, frequencies = torch.rand(1, 16, 1, 1, device=device), torch.rand(1, 32, 1, 1, device=device) + 0.5

g = fe.GraphBuilder()
data = {g.input_like(tensor): tensor for tensor in (images, weights, means, frequencies)}
(x, w, mean, a), gain = data, g.scalar()
y = ((x - mean) * 4).to(torch.bfloat16).conv(w, padding=1)
y = y + (a * y).sin() ** 2 / a
floats, packed = y.output(torch.bfloat16), (y * gain).output(torch.int8, lanes=32)

plan = g.build().plan()
results = plan({**data, gain: 16})
print(plan.explain())

exact = F.conv2d(((images - means) * 4).bfloat16().double(), weights.double(), padding=1)
exact = exact + (frequencies * exact).sin() ** 2 / frequencies
torch.testing.assert_close(results[floats], exact.bfloat16(), rtol=2**-7, atol=1e-4)
assert (layouts.from_vect_c(results[packed]) - (exact * 16).clamp(-128, 127)).abs().max() < 0.51
print("Both outputs match torch.")
