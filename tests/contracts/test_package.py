"""The package as it is installed and started."""

import shutil
import zipfile
from pathlib import Path

import pytest
from support.processes import python

ROOT = Path(__file__).parents[2]


def demo(*arguments, **options):
    return python("-c", "import sys, tridnn.frontend.cli as c; sys.exit(c.main())", "demo", *arguments, **options)


@pytest.mark.parametrize(("interpret", "backend"), [("0", "the torch evaluator"), ("1", "Triton's interpreter")])
def test_the_demo_says_where_it_ran(interpret, backend):
    done = demo("--device", "cpu", TRITON_INTERPRET=interpret)
    assert done.returncode == 0, done.stderr
    assert f"Running on CPU (cpu), with {backend}" in done.stdout
    assert "OK: 50176 of 50176" in done.stdout


def test_the_demo_explains_a_missing_gpu():
    done = demo("--device", "cuda", CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, done.stderr) == (
        1,
        "tridnn: the handle's device is cuda, but torch sees 0 CUDA device(s)\n",
    )


def test_the_wheel_holds_every_module_under_one_name(tmp_path):
    for name in ("frontend", "ops", "layouts"):
        shutil.copytree(ROOT / name, tmp_path / "source" / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path / "source")
    expected = {
        f"tridnn/{p.relative_to(tmp_path / 'source')}" for p in (tmp_path / "source").glob("*/**/*") if p.is_file()
    }
    done = python("-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "--no-index", "./source", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
    assert "tridnn/frontend/py.typed" in expected
