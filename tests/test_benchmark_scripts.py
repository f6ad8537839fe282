"""No other test runs the scripts in benchmarks/, so a moved module would break them unnoticed."""

import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "benchmarks"
# One process for all, since importing torch takes most of the time.
ASK_FOR_HELP = """
import contextlib, runpy, sys
for script in sys.argv[1:]:
    sys.argv[1:] = ["--help"]
    with contextlib.suppress(SystemExit):
        runpy.run_path(script, run_name="__main__")
"""


def test_every_script_imports_and_explains_itself():
    scripts = [path for path in sorted(FOLDER.glob("*.py")) if '"__main__"' in path.read_text("utf-8")]
    scripts.append(FOLDER / "quality")
    command = [sys.executable, "-c", ASK_FOR_HELP, *scripts]
    done = subprocess.run(command, cwd=FOLDER, capture_output=True, text=True, timeout=600, check=False)
    assert done.returncode == 0, done.stderr
    usages = [line.split()[1] for line in done.stdout.splitlines() if line.startswith("usage:")]
    assert usages == [script.name for script in scripts]
