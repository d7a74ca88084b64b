"""The documentation's code runs, its links and paths lead somewhere, and the examples run."""

import json
import os
import re
import tomllib
from pathlib import Path

import pytest
from support.processes import python

from benchmarks import attention, pygraph, report, unseen
from benchmarks.networks.report import int8_table, memory_table
from benchmarks.networks.report import table as network_table
from benchmarks.rates import fitting

ROOT = Path(__file__).parents[2]
DOCS = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [ROOT / "README.md", *DOCS, *sorted(ROOT.glob("tests/golden/**/README.md"))]
PAGES_WITH_CODE = [page for page in PAGES if "```python" in page.read_text()]
FOLDERS = (".ci", "benchmarks", "docs", "examples", "frontend", "layouts", "ops", "tests")


def prose_of(page):
    """Its text without the fenced blocks."""
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def links_of(page):
    """The file and the anchor of each relative link."""
    for target in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose_of(page))):
        if "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def anchors_of(page):
    """Those that GitHub gives its headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def relative_name(page):
    return str(page.relative_to(ROOT))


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


@pytest.mark.parametrize("page", PAGES, ids=relative_name)
def test_links_resolve(page):
    for target, anchor in links_of(page):
        assert target.exists()
        assert not anchor or anchor in anchors_of(target), target


@pytest.mark.parametrize("page", PAGES, ids=relative_name)
def test_paths_exist(page):
    """A path is a word in backticks, inline or fenced, that starts with one of the repository's folders."""
    code = " ".join(re.findall(r"```.*?```|`[^`]*`", page.read_text(), re.DOTALL))
    paths = re.findall(rf"(?<![\w/.-])(?:{'|'.join(map(re.escape, FOLDERS))})/[\w/.*-]*", code)
    assert [path for path in paths if not any(ROOT.glob(path))] == []


def test_the_readme_links_every_page():
    assert set(DOCS) - {target for target, _ in links_of(ROOT / "README.md")} == set()


@pytest.mark.parametrize(
    ("name", "table_of"),
    [
        ("h100", report.summary),
        ("h100", report.tables),
        ("unseen", unseen.table),
        ("rates", fitting.table),
        ("attention", attention.table),
        ("networks", network_table),
        ("int8", int8_table),
        ("training", network_table),
        ("training", memory_table),
        ("pygraph", pygraph.tables),
    ],
)
def test_the_tables_are_those_of_the_saved_results(name, table_of):
    rows = json.loads((ROOT / "benchmarks" / "results" / f"{name}.json").read_text())["rows"]
    assert table_of(rows) in (ROOT / "docs" / "reference" / "performance.md").read_text()


@pytest.mark.parametrize("page", PAGES_WITH_CODE, ids=relative_name)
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


def test_the_script_for_either_library():
    done = python("-m", "tridnn.frontend.cudnn", ROOT / "examples" / "either_library.py")
    assert done.stdout == "Both results of tridnn.frontend.cudnn 1.23.0 match torch.\n", done.stderr


def test_a_bundle_serves_several_threads():
    assert output_of("serving.py").endswith("from 4 threads match torch.\n")


def test_training_reaches_eagers_accuracy():
    output = output_of("training.py")
    eager, ours = map(float, re.findall(r"(\S+)% of 360", output))
    assert ours >= max(97, eager - 1)
    assert "Left to torch" not in output


def test_resnet18_recognises_the_cat(tmp_path):
    cat, image = pytest.importorskip("skimage.data").chelsea(), pytest.importorskip("PIL.Image")
    image.fromarray(cat).convert("RGBA").save(photograph := tmp_path / "cat.png")
    output = output_of("resnet18.py", photograph)
    assert output.startswith("22 fusion groups")
    assert output.count("ImageNet class 285 ") == 2  # Egyptian cat
