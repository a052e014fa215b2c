"""The manual's examples run, its commands parse, its links lead somewhere, and its ONNX reference is true."""

import ast
import re
import shlex
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest

from ortops._cli.arguments import parse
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


def test_the_commands_parse():
    blocks = [block["code"] for page in PAGES for block in FENCED.finditer(page.read_text())]
    commands = re.findall(r"^ *ortops (?!check:)(.*)$", "".join(blocks), re.MULTILINE)
    assert len(commands) > 10
    for command in commands:
        parse(shlex.split(command, comments=True))


def test_the_checks_see_faults(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A `b`\n[1](#a-b) [2](#c) [3](gone.md)\n```py\nx[0](y)\n```\n  ```python\n  1 / 0\n  ```\n")
    assert broken_links(page) == ["#c", "gone.md"]
    assert script_of(page.read_text()) == "\n" * 6 + "1 / 0"


def tables_in(section):
    """Each table as rows, which are cells by their column's heading."""
    for table in re.findall(r"(?:^\|.*\n)+", section, re.MULTILINE):
        heading, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
        yield [dict(zip(heading, row, strict=True)) for row in rows]


def names_in(cell):
    """The names that a cell lists, without what it says about them in brackets or after the list."""
    listed = re.split(r"[.:] |, (?=[a-z])", re.sub(r"\([^()]*\)", "", cell))[0]
    return re.findall(r"`([A-Za-z]\w+)`", listed)


def number(text):
    return ast.literal_eval(text.strip("`").replace("2^62", str(2**62)))


def claims_of(reference):
    """What the tables say, as (operator, "inputs" or "outputs", names) and (operator, attribute, default)."""
    for section in re.split(r"^#+ ", reference, flags=re.MULTILINE):
        title, tables = section.partition("\n")[0].strip("`"), list(tables_in(section))
        operators = [title] if title in SIGNATURES else []
        for row in (row for table in tables for row in table if "Operator" in row):
            (operator,) = names_in(row["Operator"])
            operators.append(operator)
            if "Inputs" in row and "then as" not in row["Inputs"]:
                yield operator, "inputs", names_in(row["Inputs"])
            for name, default in re.findall(r"`(\w+)` = (-?\d+(?:\.\d+)?(?:e-\d+)?)", row.get("Attributes", "")):
                yield operator, name, number(default)
            if "Default `wanted`" in row:
                yield operator, "wanted", number(row["Default `wanted`"])
                yield operator, "outputs", names_in(row["Outputs"])
        for table in tables:
            kind = next(iter(table[0]))
            if kind in ("Input", "Output") and title in SIGNATURES:
                yield title, f"{kind.lower()}s", [name for row in table for name in names_in(row[kind])]
            for row in (row for row in table if kind == "Attribute" and row["Default"]):
                names, defaults = names_in(row[kind]), number(row["Default"])
                defaults = defaults if isinstance(defaults, tuple) else [defaults] * len(names)
                for name, default in zip(names, defaults, strict=True):
                    owners = [operator for operator in operators if name in SIGNATURES[operator].attributes]
                    yield from ((operator, name, default) for operator in owners or operators)


def false_claims(reference):
    false = []
    for operator, field, claimed in claims_of(reference):
        signature = SIGNATURES[operator]
        true = {**signature.attributes, "inputs": signature.inputs, "outputs": signature.outputs}.get(field)
        if isinstance(true, float):
            claimed, true = np.float32(claimed), np.float32(true)
        if claimed != (list(true) if isinstance(true, tuple) else true):
            false.append((operator, field, claimed, true))
    return false


def test_the_onnx_reference_has_the_order_and_the_defaults_of_the_signatures():
    reference = (ROOT / "docs/onnx.md").read_text()
    assert false_claims(reference) == []
    # That one is described by how it differs from `Attention`.
    assert {operator for operator, *_ in claims_of(reference)} >= SIGNATURES.keys() - {"UnpaddedAttention"}


@pytest.mark.parametrize(
    ("true", "false", "fault"),
    [
        ("| `softcap` | 0.0 |", "| `softcap` | 1.0 |", ("Attention", "softcap")),
        ("| `softcap` | 0.0 |", "| `cap` | 0.0 |", ("Attention", "cap")),
        ("`student`, `teacher`", "`teacher`, `student`", ("KLDivLogits", "inputs")),
        ("`temperature` = 1.0", "`temperature` = 2.0", ("KLDivLogits", "temperature")),
    ],
)
def test_a_false_claim_is_seen(true, false, fault):
    reference = (ROOT / "docs/onnx.md").read_text()
    assert fault in [claim[:2] for claim in false_claims(reference.replace(true, false))]


@pytest.mark.parametrize("signature", SIGNATURES.values(), ids=SIGNATURES)
def test_the_onnx_reference_names_every_field(signature):
    named = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", (ROOT / "docs/onnx.md").read_text()))))
    assert {signature.name, *signature.inputs, *signature.outputs, *signature.attributes} <= named
