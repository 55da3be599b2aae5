"""The manual's code and links. `test_frameworks.py` runs the blocks that are for other frameworks."""

import contextlib
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch

import fusestep
from fusestep.__main__ import main
from tests.support.trainers import llama

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = sorted([*ROOT.glob("*.md"), *DOCS.glob("*.md")])
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def blocks(page, language):
    return [code for its_language, code in FENCED.findall(page.read_text()) if its_language == language]


def prose(page):
    return FENCED.sub("", page.read_text())


def run_page(page, folder):
    """A page's blocks run in order, in one namespace. Those that need a GPU say so in their first line."""
    namespace = {"__name__": "manual"}
    with contextlib.chdir(folder):
        for block in blocks(page, "python"):
            code = compile(block, str(page), "exec")
            if torch.cuda.is_available() or not block.startswith("# Needs a GPU"):
                exec(code, namespace)
    assert len(namespace) > 2
    return namespace


@each([page for page in PAGES if blocks(page, "python") and page.name not in ("sharding.md", "trainers.md")])
def test_the_manuals_code_runs(page, tmp_path):
    run_page(page, tmp_path)


def run_page_on_sharding(folder):
    run_page(DOCS / "sharding.md", folder)


def test_the_manuals_page_on_sharding_runs(on_ranks, tmp_path):
    on_ranks(2, run_page_on_sharding, tmp_path)


@pytest.mark.xdist_group("trainers")
def test_the_manuals_trainer_trains_and_its_commands_give_torch_the_checkpoint(tmp_path, monkeypatch):
    model, page = llama(pytest.importorskip("transformers")).bfloat16(), DOCS / "trainers.md"
    monkeypatch.chdir(tmp_path)
    run_page(page, tmp_path)["fine_tune"](model, [{"input_ids": row, "labels": row} for row in torch.eye(8).long()])
    [saved] = Path("out").glob("checkpoint-*")
    saved = saved.rename("out/checkpoint-500")
    assert "weight_master_v1" in torch.load(saved / "optimizer.pt")["state"][0]

    [commands] = blocks(page, "sh")
    for line in commands.splitlines():
        match shlex.split(line):
            case ["mv", source, target]:
                shutil.move(source, target)
            case ["python", "-m", "fusestep", *arguments]:
                assert main(arguments) == 0
            case _:
                pytest.fail(f"this test cannot run {line!r}")
    assert torch.load(saved / "optimizer.pt")["state"][0].keys() == {"step", "exp_avg", "exp_avg_sq"}


@each(PAGES)
def test_no_python_block_is_marked_so_that_it_would_not_run(page):
    text = page.read_text()
    if page.name == "coming-from.md":
        text = text.partition("\n## Axolotl")[0]
    assert not re.search(r"^( +```python|\s*```(py|python3|pycon))$", text, re.MULTILINE)


def anchors(page):
    """Returns the names that GitHub gives the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@each(PAGES)
def test_the_manuals_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))
    assert [link for link in links if not leads_somewhere(link, page)] == []


def test_the_pages_that_the_code_names_exist():
    for source in (*ROOT.glob("src/**/*.py"), *ROOT.glob("examples/*.py")):
        for link in re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", source.read_text()):
            assert leads_somewhere(link, ROOT / "README.md"), f"{source.name} names {link}"


@pytest.mark.parametrize(
    ("module", "page"), [(fusestep, "api.md"), (fusestep.functional, "api.md"), (fusestep.ops, "rules.md")]
)
def test_every_public_name_is_in_the_manual(module, page):
    quoted = " ".join(re.findall(r"`(.+?)`", prose(DOCS / page)))
    assert set(module.__all__) - set(re.findall(r"\w+", quoted)) == set()


def test_every_raw_file_and_chart_is_shown():
    page = (ROOT / "docs" / "benchmarks.md").read_text()
    files = [*(ROOT / "benchmarks" / "results").glob("*.json"), *(ROOT / "docs").glob("*.svg")]
    assert files and [path.name for path in files if f"{path.name})" not in page] == []
