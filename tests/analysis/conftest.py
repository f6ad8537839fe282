import pytest

from twinyoke.analysis import analyze


@pytest.fixture
def analyzed(tmp_path):
    """Analyses source text. Keywords that `analyze` does not take are sizes."""

    def run(text, suffix=".c", options=None, **values):
        (path := tmp_path / f"program{suffix}").write_text(text)
        options = dict(options or {})
        return analyze(path, values=values | options.pop("values", {}), **options)

    return run
