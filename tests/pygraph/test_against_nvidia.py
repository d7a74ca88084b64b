"""The same programs on NVIDIA's module and on ours. It needs a GPU, and the package nvidia-cudnn-frontend."""

import contextlib
import importlib.util
from typing import NamedTuple

import pytest
from programs import FIXED, RANDOM, script_of
from support.compiling import new_process

from tridnn.frontend import cudnn

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not importlib.util.find_spec("cudnn"), reason="needs nvidia-cudnn-frontend"),
]
_TF32 = 2e-3  # cuDNN rounds the operands of a FLOAT product to it
_FAULTS_OF_CUDNN = {
    "an INT32 result of an int8 convolution": ["conv_fprop in int8"],
    "a matmul and a ReLU with clips": [6],
    "pointwise operations that broadcast along three axes": [37, 63, 87],
    "a fusion on an NCHW convolution whose result is NHWC": [45, 257],
    "a bias after a filter gradient": [172],
    "a bias after a layer norm's gradient, which faults the GPU": [170],
    "a slice before several operations, on which execute fails": ["slice with steps", 82, 86, 97],
    "the sink's gradient under dropout, or with ragged statistics": [165, 286],
    "ragged statistics in decoding, which are partly unwritten": ["sdpa, ragged decoding"],
    "gradients under a given mask": ["sdpa_backward, document mask", "sdpa_backward, given dropout"],
    "lengths without the padding mask, by which it still skips": [
        "sdpa, lengths for a score_mod alone",
        "sdpa_backward, lengths for a score_mod alone",
    ],
}
"""The programs for which the first plan of cuDNN 9.19 does not give what float64 torch does."""


class Verdict(NamedTuple):
    inferred: list | None = None
    refusal: str | None = None
    fault: str | None = None


def on_nvidia(title):
    """What NVIDIA's module makes of a program, with its values checked against float64 torch."""
    nvidia, inferred = importlib.import_module("cudnn"), None
    try:
        script = script_of(nvidia, title)
        inferred = script.inferred()
        script.build()
    except (nvidia.cudnnGraphNotSupportedError, RuntimeError) as refusal:
        return Verdict(inferred, refusal=str(refusal))
    # Building fills in attention's types. It also transposes k and makes slices real, which is no inference.
    inferred = [shown._replace(type=built.type) for shown, built in zip(inferred, script.attributes(), strict=True)]
    try:
        script.check(script.run(), only_defined=True, least_tolerance=_TF32)
    except (AssertionError, RuntimeError) as fault:
        return Verdict(inferred, fault=str(fault))
    return Verdict(inferred)


class Peer:
    """A process for NVIDIA's module, which is replaced after a fault, since that may have spoilt its CUDA context."""

    def __init__(self):
        self.stack, self._pool = contextlib.ExitStack(), None

    def verdict(self, title):
        pool, self._pool = self._pool or self.stack.enter_context(new_process()), None
        verdict = pool.submit(on_nvidia, title).result()
        if verdict.fault and "CUDA" in verdict.fault:
            self.stack.close()
        else:
            self._pool = pool
        return verdict


@pytest.fixture(scope="module")
def peer():
    with (peer := Peer()).stack:
        yield peer


@pytest.mark.parametrize("title", [*FIXED, *RANDOM])
def test_both_modules_agree(peer, title, record_property):
    script = script_of(cudnn, title)
    inferred = script.inferred()
    script.build()
    script.check(script.run())
    verdict = peer.verdict(title)
    for own, theirs in zip(inferred, verdict.inferred or inferred, strict=True):
        assert own == (theirs._replace(type=own.type) if verdict.refusal and theirs.type == "NOT_SET" else theirs)
    assert not verdict.fault or any(title in titles for titles in _FAULTS_OF_CUDNN.values()), verdict.fault
    record_property("peer", "refused" if verdict.refusal else "miscomputed" if verdict.fault else "agreed on")
    record_property("refusal", verdict.refusal)
