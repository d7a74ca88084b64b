"""With a GPU the kernels run compiled. Without one they run in Triton's interpreter."""

import collections
import gc
import os
import tempfile
from pathlib import Path

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # before Triton is imported

os.environ.setdefault("TRIDNN_CACHE_DIR", str(Path(tempfile.gettempdir()) / f"tridnn-tests-{os.getuid()}"))

from support import quick_interpreter
from support.compiling import new_process

import tridnn.frontend as fe
from tridnn.frontend.classic import call
from tridnn.frontend.search import tuning
from tridnn.frontend.storage import tuning_cache
from tridnn.ops.engine.protocol import Declined
from tridnn.ops.hopper.support import require_hopper
from tridnn.ops.program import device
from tridnn.ops.runtime import store


def pytest_addoption(parser):
    parser.addoption("--all-configs", action="store_true", help="run every config of every engine in each value test")
    parser.addoption("--graphs", type=int, help="how many random graphs to try, for a longer run than the default")
    parser.addoption("--layers", type=int, help="how many random layers to try on each engine and kind of operation")
    parser.addoption("--first-seed", type=int, default=0, help="the seed of the first random graph or layer")


def pytest_configure(config):
    if config.getoption("--all-configs"):
        os.environ["TRIDNN_TEST_ALL_CONFIGS"] = "1"
    torch.set_num_threads(1)
    if device.INTERPRETING:
        quick_interpreter.install()


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all of torch's modules, and all the tests


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (device.INTERPRETING or not torch.cuda.is_available()):
        pytest.skip("needs a CUDA device")
    torch.manual_seed(0)


def pytest_terminal_summary(terminalreporter):
    passed = terminalreporter.stats.get("passed", ())
    if cases := [count for report in passed for name, count in report.user_properties if name == "cases"]:
        terminalreporter.write_line(f"{sum(cases)} cases on {len(cases)} plans of random layers were right")
    peer = collections.Counter(value for report in passed for name, value in report.user_properties if name == "peer")
    for verdict, count in peer.items():
        terminalreporter.write_line(f"NVIDIA's module {verdict} {count} of the programs that tridnn's ran")


@pytest.fixture(autouse=True)
def tuning_folder(tmp_path, monkeypatch):
    """Each test starts with nothing tuned. Compiled kernels are shared."""
    monkeypatch.setattr(tuning_cache, "folder", lambda: tmp_path / "tuning")
    tuning._cache_slot.cache_clear()
    store.warn_once.cache_clear()
    return tmp_path / "tuning"


@pytest.fixture(scope="module")
def compiler_process():
    with new_process() as pool:
        yield pool


@pytest.fixture
def inference():
    """The test runs without gradients, and with nothing compiled yet."""
    torch.compiler.reset()
    with torch.no_grad():
        yield


@pytest.fixture
def handle():
    """A handle whose plans run the Triton kernels."""
    kernels = fe.Handle()
    assert kernels.description.backend is not device.Backend.EVALUATOR
    return kernels


@pytest.fixture
def needs_hopper(handle):
    try:
        require_hopper(handle.description)
    except Declined as reason:
        pytest.skip(str(reason))


@pytest.fixture
def evaluator(monkeypatch):
    """A handle for the CPU evaluator. Without a GPU, the default handle is then the same."""
    monkeypatch.setattr(device, "INTERPRETING", False)
    forget_devices()
    yield fe.Handle("cpu")
    forget_devices()


@pytest.fixture(params=["kernels", "evaluator"])
def any_handle(request):
    """The test runs twice: on the Triton kernels, and on the CPU evaluator."""
    return request.getfixturevalue("handle" if request.param == "kernels" else "evaluator")


def forget_devices():
    device.describe_device.cache_clear()
    call._plans.clear()
