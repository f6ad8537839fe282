"""Runs the `*_cases.py` beside it in a process of their own, since the strict device changes all of torch.

To run some by hand, name them alone: `pytest tests/strict/ggml_cases.py`.
"""

import subprocess
import sys
from pathlib import Path


def test_the_cases_pass_on_the_strict_device(pytestconfig, tmp_path):
    cases = sorted(Path(__file__).parent.glob("*_cases.py"))
    assert cases
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={tmp_path}"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options, *cases],
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
        timeout=900,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
