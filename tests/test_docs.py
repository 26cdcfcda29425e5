"""The manual's commands and code, run as a reader would run them, on rg's installed wheel."""

import os
import shutil
import subprocess
import tomllib
from pathlib import Path

import manual
import pytest
from support import ROOT
from wheels import Environment

RUNNABLE = [
    ROOT / "README.md",
    *ROOT.glob("docs/tutorial.md"),
    *sorted(ROOT.glob("docs/guides/*.md")),
    *sorted(ROOT.glob("docs/explanations/*.md")),
]
PAGES = sorted(
    [
        *ROOT.glob("*.md"),
        *ROOT.glob("docs/**/*.md"),
        *ROOT.glob("plugins/*/README.md"),
        *ROOT.glob("examples/*/README.md"),
    ]
)
INTERPRETERS = {"sh": ["bash", "-e", "-o", "pipefail"], "python": ["python"]}


def name_of(page):
    return str(page.relative_to(ROOT))


class Reader:
    """Someone who has installed rg, and follows one page in an empty folder."""

    def __init__(self, folder):
        environment = Environment(folder)
        for tool in ("pip", "pytest"):
            script = environment.bin / tool
            script.write_text(f'#!/bin/sh\nexec python -m {tool} "$@"\n')
            script.chmod(0o755)
        for shipped in ("specs", "examples"):
            shutil.copytree(environment.source / shipped, shipped)
        self.variables = environment.variables | {
            "PATH": f"{environment.bin}{os.pathsep}{os.environ['PATH']}",
            "PIP_NO_INDEX": "1",
            "PIP_NO_BUILD_ISOLATION": "0",  # pip reads this as "build isolation: off"
            "COLUMNS": "120",
        }
        self.output = ""

    def follow(self, block):
        if block.title:
            Path(block.title).parent.mkdir(parents=True, exist_ok=True)
            Path(block.title).write_text(block.text, encoding="utf-8")
        elif block.language == "toml":
            tomllib.loads(block.text)
        elif block.language == "text":
            missing = manual.first_missing(block.text, self.output)
            assert missing is None, f"Line {block.line} quotes\n{missing}\nof\n{self.output}"
        else:
            self.run(block)

    def run(self, block):
        assert block.language in INTERPRETERS, f"Mark line {block.line} sh, python, toml or text."
        script = Path(f"block_at_line_{block.line}")
        script.write_text(block.text, encoding="utf-8")
        done = subprocess.run(
            [*INTERPRETERS[block.language], script],
            env=self.variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.output = done.stdout
        assert done.returncode == 0, f"The block at line {block.line} failed:\n{self.output}"


@pytest.mark.slow
@pytest.mark.parametrize("page", RUNNABLE, ids=name_of)
def test_a_page_runs_and_prints_what_it_quotes(page, tmp_path_factory):
    blocks = list(manual.blocks(page))
    if not blocks:
        pytest.skip("The page has no code.")
    reader = Reader(tmp_path_factory.mktemp("reader"))
    for block in blocks:
        reader.follow(block)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_link_leads_somewhere(page):
    broken = []
    for link in manual.links(page):
        if "://" in link:
            continue
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in manual.anchors(target)):
            broken.append(link)
    assert not broken


def test_a_quotation_may_differ_from_the_output_in_numbers_and_layout_alone():
    output = "muon wins by 0.25\n(p = 3e-4), on 3 seeds. Wrote report.html"
    assert manual.first_missing("muon wins by -1,200.5 (p = 0.01) ... report.html", output) is None
    assert manual.first_missing("adamw wins by 0.25", output) == "adamw wins by 0.25"
    assert manual.first_missing("report.html ... muon wins", output) == " muon wins"


def test_comments_shorten_or_skip_only_the_block_below_them():
    page = Path("page.md")
    page.write_text(
        "<!-- in tests: 1000 => 2 -->\n```sh\nsleep 1000\n```\n\n"
        "<!-- not tested: it needs a cluster -->\n```sh\nsbatch job\n```\n\n"
        '```toml title="my.toml"\nsteps = 1000\n```\n'
    )
    found = [(block.language, block.title, block.text) for block in manual.blocks(page)]
    assert found == [("sh", None, "sleep 2\n"), ("toml", "my.toml", "steps = 1000\n")]
