"""The documentation's code runs, and so does the example."""

import re
from pathlib import Path

import pytest
from test_package import python

ROOT = Path(__file__).parents[1]
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_blocks(page):
    done = python("-c", "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)))
    assert done.returncode == 0, done.stderr


def test_resnet18_recognises_the_cat():
    pytest.importorskip("skimage")
    done = python(ROOT / "examples" / "resnet18.py")
    if "huggingface_hub.errors" in done.stderr:
        pytest.skip("the pretrained weights cannot be downloaded")
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("20 convolutions")
    assert done.stdout.count("ImageNet class 285 ") == 2  # Egyptian cat
