"""The manual's examples run, its links lead somewhere, and its ONNX reference is complete."""

import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from ortops._operators import SIGNATURES

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"^(?P<indent> *)```(?P<language>\w*)\n(?P<code>.*?)^ *```$", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"""\]\(<?([^)\s>]+)|(?:src|href)="([^"]+)|^\[[^\]]+\]: +(\S+)""", re.MULTILINE)


def script_of(text):
    """A page's Python blocks, each line at its number on the page, so that a traceback points there."""
    lines = []
    for block in FENCED.finditer(text):
        if block["language"] == "python":
            lines += [""] * (text.count("\n", 0, block.start("code")) - len(lines))
            lines += [line.removeprefix(block["indent"]) for line in block["code"].splitlines()]
    return "\n".join(lines)


def anchors_of(page):
    headings = re.findall(r"^#+ +(.+)$", FENCED.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCED.sub("", page.read_text()))
    broken = []
    for link in map("".join, LINK.findall(prose)):
        parts = urlsplit(link)
        if parts.scheme:
            continue
        target = page.parent / unquote(parts.path) if parts.path else page
        names_a_heading = parts.fragment and target.suffix == ".md"
        if not target.exists() or (names_a_heading and parts.fragment not in anchors_of(target)):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", [page for page in PAGES if script_of(page.read_text())], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    """In a process of their own, so that no page leans on what another test has imported or registered."""
    script, folder = tmp_path / f"{page.name}.py", tmp_path / "empty"
    script.write_text(script_of(page.read_text()))
    folder.mkdir()
    result = subprocess.run([sys.executable, script], cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    assert broken_links(page) == []


def test_the_checks_see_faults(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A `b`\n[1](#a-b) [2](#c) [3](gone.md)\n```py\nx[0](y)\n```\n  ```python\n  1 / 0\n  ```\n")
    assert broken_links(page) == ["#c", "gone.md"]
    assert script_of(page.read_text()) == "\n" * 6 + "1 / 0"


@pytest.mark.parametrize("signature", SIGNATURES.values(), ids=SIGNATURES)
def test_the_onnx_reference_names_every_field(signature):
    named = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", (ROOT / "docs/onnx.md").read_text()))))
    assert {signature.name, *signature.inputs, *signature.outputs, *signature.attributes} <= named
