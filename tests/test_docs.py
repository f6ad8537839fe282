import re
import runpy
import shlex
import socket
from pathlib import Path

import pytest
import uvicorn
from tiny import text, tiny_model, tiny_tokenizer
from transformers import LlamaForCausalLM

from twinyoke.headplan.plan import read_plan
from twinyoke.models import load
from twinyoke.planning import plan_attention
from twinyoke.serve.app import Access

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def prose(path):
    return re.sub(r"```.*?```", "", path.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(path):
    """As GitHub makes them: lower case, no punctuation, and a hyphen for each space."""
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def relative_links(page):
    """Each as (the file or folder, its anchor or "")."""
    for link in re.findall(r"\]\((?!\w+:)([^)]*)\)", prose(page)):
        name, _, anchor = link.partition("#")
        yield (page.parent / name if name else page).resolve(), anchor


def test_every_link_resolves():
    broken = [
        f"{page.relative_to(ROOT)} -> {path}#{anchor}"
        for page in PAGES
        for path, anchor in relative_links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert not broken


def test_the_readme_links_to_every_page():
    linked = {path for path, _ in relative_links(ROOT / "README.md")}
    assert {page.resolve() for page in PAGES[1:]} <= linked


def test_every_page_that_the_code_names_exists():
    code = [path for folder in ("src", "benchmarks", "examples") for path in (ROOT / folder).rglob("*.py")]
    missing = [
        f"{path.relative_to(ROOT)} -> {page}"
        for path in [ROOT / "Makefile", *code]
        for page in re.findall(r"docs/[\w/-]+\.md", path.read_text(encoding="utf-8"))
        if not (ROOT / page).exists()
    ]
    assert not missing


def test_the_readmes_example_runs(cli, monkeypatch):
    """Word for word: a tiny model is saved in a folder that has the real one's name."""
    for part in (tiny_model(), tiny_tokenizer()):
        part.save_pretrained("HuggingFaceTB/SmolLM2-135M")
    files = {"my.txt": text()[:50_000], "other.txt": text()[50_000:], "long.txt": text()[:500]}
    for name, content in files.items():
        Path(name).write_text(content, encoding="utf-8")

    _, example = blocks("README.md", "sh")
    outputs = {}
    monkeypatch.setattr(Access, "listen", lambda _: socket.create_server(("127.0.0.1", 0)))
    monkeypatch.setattr(uvicorn.Server, "run", lambda *_: None)  # The server loads, and then ends.
    for line in example.splitlines():
        program, command, *arguments = shlex.split(line, comments=True)
        status, outputs[command], errors = cli(command, *arguments)
        assert (program, status) == ("twinyoke", 0), errors
    assert outputs["convert"].startswith("Within the budget")
    assert "KL on text" in outputs["evaluate"] and outputs["generate"].strip()
    assert isinstance(load("fast"), LlamaForCausalLM)


@pytest.mark.parametrize(
    "page",
    [
        "docs/operators/attention.md",
        "docs/models/python.md",
        "docs/models/captured.md",
        "docs/models/folders.md",
        "docs/linalg/cholesky.md",
        "docs/linalg/svd.md",
        "docs/planning/plan.md",
        "docs/operators/fused.md",
        "docs/models/training.md",
        "docs/planning/analysis.md",
        "docs/linalg/cluster.md",
        "docs/llama-cpp/tenstorrent.md",
    ],
)
def test_the_example_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = blocks(page, "python")
    assert examples
    exec("\n".join(examples), {})


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("matmul_*.py")), ids=lambda path: path.name)
def test_the_script_runs(path, tmp_path, monkeypatch):
    """Each checks its own result."""
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(path), run_name="__main__")


def test_the_plan_shown_is_valid(tmp_path):
    (tmp_path / "plan.json").write_text(blocks("docs/models/python.md", "json")[0])
    assert read_plan(tmp_path / "plan.json")[0].conversion.context == 4096


def test_the_profile_shown_can_be_planned_for(tmp_path):
    (tmp_path / "card.json").write_text(blocks("docs/planning/machines.md", "json")[0])
    report = plan_attention(heads=8, dim=64, tokens=4096, window=64, machine=tmp_path / "card.json")
    assert 0 < report.chosen.window_heads < 8
