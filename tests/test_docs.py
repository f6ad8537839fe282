import re
from pathlib import Path

import pytest

from twinyoke.models.plan import read_plan

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", ["README.md", "docs/models.md"])
def test_the_example_runs(page):
    (example,) = blocks(page, "python")
    exec(example, {})


def test_the_plan_shown_is_valid(tmp_path):
    (tmp_path / "plan.json").write_text(blocks("docs/models.md", "json")[0])
    assert read_plan(tmp_path / "plan.json")[0].conversion.context == 4096
