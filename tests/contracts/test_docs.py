"""The documentation's code runs, and so do the examples."""

import os
import re
import tomllib
from pathlib import Path

import pytest
from support.processes import python

ROOT = Path(__file__).parents[2]
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))) if "```python" in page.read_text()]


@pytest.fixture
def entry_points(tmp_path):
    """A PYTHONPATH with the project's entry points, so that they are found where it is not installed."""
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    sections = [f"[{group}]\n" + "".join(f"{k} = {v}\n" for k, v in found.items()) for group, found in groups.items()]
    (folder := tmp_path / "site" / "tridnn-0.dist-info").mkdir(parents=True)
    (folder / "METADATA").write_text("Name: tridnn\nVersion: 0\n")
    (folder / "entry_points.txt").write_text("".join(sections))
    paths = (path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path)
    return os.pathsep.join([*map(os.path.abspath, paths), str(folder.parent)])


def output_of(example, *arguments):
    done = python(ROOT / "examples" / example, *arguments)
    if "huggingface_hub.errors" in done.stderr:
        pytest.skip("the pretrained weights cannot be downloaded")
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_blocks(page, entry_points):
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    done = python("-c", code, PYTHONPATH=entry_points)
    assert done.returncode == 0, done.stderr


def test_both_ways_to_a_fused_convolution():
    assert output_of("fused_convolution.py").count("matches torch") == 2


def test_the_custom_fusion_is_one_group():
    output = output_of("custom_fusion.py")
    assert "\n1 group(s)" in output
    assert output.endswith("Both outputs match torch.\n")


def test_training_lowers_the_loss():
    first, *_, last = map(float, re.findall(r"loss (\S+)", output_of("training.py")))
    assert last < first / 4


def test_resnet18_recognises_the_cat(tmp_path):
    cat, image = pytest.importorskip("skimage.data").chelsea(), pytest.importorskip("PIL.Image")
    image.fromarray(cat).convert("RGBA").save(photograph := tmp_path / "cat.png")
    output = output_of("resnet18.py", photograph)
    assert output.startswith("23 fusion groups")
    assert output.count("ImageNet class 285 ") == 2  # Egyptian cat
