"""Threads and processes share plans and the cache folder, and a failing disk or a full GPU stops nothing."""

import errno
import os
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support.graphs import reference_conv, short_graph
from support.searching import assert_right, finalists, forget_winners, make_the_last_fastest, small_graph

import tridnn.frontend as fe
from tridnn.frontend.search import trial, tuning
from tridnn.frontend.storage import tuning_cache
from tridnn.ops.runtime import store

pytestmark = pytest.mark.usefixtures("two_finalists")


@pytest.fixture
def two_finalists(monkeypatch):
    monkeypatch.setattr(tuning, "shortlist", lambda choices: choices[:2])


def start_python(code, *arguments, **environment):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.Popen(command, env=os.environ | environment, stderr=subprocess.PIPE, text=True)


def assert_finishes_quietly(processes):
    results = [(process.communicate()[1], process.returncode) for process in processes]
    assert all(status == 0 and not re.search("cache (file|folder)", errors) for errors, status in results), results


def test_eight_threads_build_tune_and_run_shared_plans(handle, tuning_folder):
    cache, workspace, together = fe.ExecutionPlanCache(), fe.Workspace(), threading.Barrier(8, timeout=300)

    def work(number):
        together.wait()
        with torch.cuda.stream(torch.cuda.Stream() if handle.device.type == "cuda" else None):
            images, weights = (torch.randint(-3, 4, s).half() for s in ([1, 16, 6, 4], [32, 16, 1 + number % 2, 1]))
            graph, data, y = short_graph(handle, lambda x, w: x.conv(w).relu().output(), images, weights)
            cache.add_plan_to_cache(graph, own := graph.plan(tune=True))
            for _ in range(3):
                out = cache.get_plan_from_cache(graph)(data, workspace)[y]
                if handle.device.type == "cuda":  # neither is possible while another thread captures a CUDA graph
                    torch.rand(1, device=handle.device)
                    torch.cuda.synchronize()
                assert torch.equal(out.cpu().double(), reference_conv(images, weights).relu())
        return own

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(work, range(8)))) == 2
    assert len(cache) == len(list(tuning_folder.iterdir())) == 2


TUNER = """
import sys
sys.path.insert(0, sys.argv[1])
from support.searching import small_graph
from support import quick_interpreter
import tridnn.frontend as fe
from tridnn.frontend.search import tuning
if not fe.is_available():
    quick_interpreter.install()
tuning.shortlist = lambda choices: choices[:2]
for taps in (1, int(sys.argv[2])):
    small_graph(fe.Handle(), taps=taps).config(tune=True)
"""


def test_processes_share_their_winners(handle, tmp_path, monkeypatch):
    tests = Path(__file__).parents[1]
    assert_finishes_quietly([start_python(TUNER, tests, taps, TRIDNN_CACHE_DIR=str(tmp_path)) for taps in (2, 3)])
    assert len(list(tuning_cache.folder().iterdir())) == 3
    monkeypatch.setattr(tuning, "try_choices", None)
    for taps in (1, 2, 3):
        assert_right(small_graph(handle, taps=taps).plan(tune=True))


WRITER = """
import sys
from pathlib import Path
from tridnn.ops.runtime import store
folder, own = Path(sys.argv[1]), int(sys.argv[2])
for number in range(50):
    store.write(folder / "contested", bytes([own]) * 100_000)
    store.write(folder / f"{own}-{number}", bytes([own]))
    seen = store.read(folder / "contested")
    assert seen == seen[:1] * 100_000
"""


def test_concurrent_writers_lose_nothing_and_readers_see_whole_files(tmp_path):
    folder = tmp_path / "new" / "entries"
    assert_finishes_quietly([start_python(WRITER, folder, own) for own in range(4)])
    names = {f"{own}-{number}" for own in range(4) for number in range(50)}
    assert {path.name for path in folder.iterdir()} == names | {"contested"}


DYING_WRITER = """
import resource, signal, sys
from pathlib import Path
from tridnn.ops.runtime import store
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
store.write(Path(sys.argv[1]), bytes(1000))
"""


def test_a_writer_that_is_killed_midway_leaves_the_entry_whole(handle, monkeypatch, tuning_folder, caplog):
    timings, graph = make_the_last_fastest(monkeypatch), small_graph(handle)
    config = graph.config(tune=True)
    (path,) = tuning_folder.iterdir()
    writer = start_python(DYING_WRITER, path)
    writer.communicate()
    assert writer.returncode == -signal.SIGXFSZ
    forget_winners()
    assert graph.config(tune=True) == config
    assert (timings, caplog.messages) == ([2], [])


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC], ids=errno.errorcode.get)
def test_a_folder_that_takes_no_more_is_still_read(handle, monkeypatch, tuning_folder, caplog, code):
    timings, (old, new) = make_the_last_fastest(monkeypatch), (small_graph(handle, taps=taps) for taps in (1, 2))
    config, write = old.config(tune=True), Path.write_bytes
    before = list(tuning_folder.iterdir())

    def failing_write(path, data):
        if path.parent != tuning_folder:
            return write(path, data)
        write(path, data[:10])
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(Path, "write_bytes", failing_write)
    forget_winners()
    assert old.config(tune=True) == config
    assert new.config(tune=True) == new.config(tune=True)
    assert (len(timings), list(tuning_folder.iterdir())) == (2, before)
    assert caplog.messages == [f"cannot write to the cache folder {tuning_folder}: {os.strerror(code)}"]


def test_a_file_in_the_place_of_the_folder_is_left_alone(handle, monkeypatch, tuning_folder, caplog):
    make_the_last_fastest(monkeypatch)
    tuning_folder.write_text("precious")
    assert_right(small_graph(handle).plan(tune=True))
    assert (tuning_folder.read_text(), len(caplog.messages)) == ("precious", 1)


def test_the_cache_folder_follows_the_environment(monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    for own, xdg, expected in [
        ("~/own", "/x", "/home/someone/own"),
        ("", "/x", "/x/tridnn"),
        ("", "", "/home/someone/.cache/tridnn"),
    ]:
        monkeypatch.setenv("TRIDNN_CACHE_DIR", own)
        monkeypatch.setenv("XDG_CACHE_HOME", xdg)
        assert store.cache_directory() == Path(expected)


def fail_once(monkeypatch, name, error):
    real, errors = getattr(trial, name), [error]

    def function(*arguments, **options):
        if errors:
            raise errors.pop()
        return real(*arguments, **options)

    monkeypatch.setattr(trial, name, function)


@pytest.mark.parametrize("stage", ["executor_for", "microseconds"])
def test_a_candidate_out_of_memory_is_skipped_and_tried_again_later(handle, monkeypatch, tuning_folder, stage):
    timings, graph = make_the_last_fastest(monkeypatch), small_graph(handle)
    fail_once(monkeypatch, stage, torch.OutOfMemoryError())
    assert_right(graph.plan(tune=True))
    assert not tuning_folder.exists()
    graph.config(tune=True)
    assert timings == [1, 2]
    assert tuning_folder.exists()


def test_no_room_for_the_scratch_buffers(handle, monkeypatch):
    fail_once(monkeypatch, "ReferenceCheck", torch.OutOfMemoryError())
    with pytest.raises(fe.NotSupportedError, match="no room for them; free some memory, or plan it untuned"):
        small_graph(handle).plan(tune=True)


def test_a_candidate_that_triton_fails_on_is_dropped(handle, monkeypatch, caplog):
    make_the_last_fastest(monkeypatch)
    graph = small_graph(handle)
    fail_once(monkeypatch, "executor_for", trial.TritonError("no such instruction"))
    assert graph.config(tune=True).choices == (finalists(graph)[1],)
    assert "Triton failed on it: no such instruction" in caplog.text
