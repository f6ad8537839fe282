import re
import runpy
from pathlib import Path

import pytest

from twinyoke.headplan.plan import read_plan
from twinyoke.planning import plan_attention

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/models/python.md",
        "docs/linalg/cholesky.md",
        "docs/linalg/svd.md",
        "docs/planning/plan.md",
        "docs/operators/fused.md",
        "docs/models/training.md",
        "docs/planning/analysis.md",
        "docs/linalg/cluster.md",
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
