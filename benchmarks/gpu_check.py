"""`make gpu-check`: every GPU test, then every GPU benchmark as one table, within a limit of time.

A step that fails does not stop the others, since time on a GPU is scarce. The exit status reports it.
"""

import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
from pathlib import Path

from options import parser

from twinyoke.timing import stopwatch

SECONDS = 460
TEST_SECONDS = 220
BENCHMARKS = ["gpu_attention.py", "gpu_models.py", "gpu_cholesky.py", "gpu_fused.py", "gpu_tiles.py"]
NEEDED = ["torch", "triton", "transformers", "pydantic", "platformdirs", "pytest", "xdist", "hypothesis"]
FOLDER = Path(__file__).parent
NOT_COLLECTED = ["tests/analysis", "tests/cli/test_scheduler.py", "tests/linalg/test_dask_*"]
"""They have no GPU test, and import islpy or Dask, which GPU images lack."""


def run(arguments, seconds, **options):
    """What went wrong, if anything."""
    if seconds <= 0:
        return "was left no time"
    with subprocess.Popen([sys.executable, *arguments], start_new_session=True, **options) as process:
        try:
            return "failed" if process.wait(seconds) else None
        except subprocess.TimeoutExpired:
            return "ran out of time"
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGINT)  # pytest then reports the failures so far.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(8)
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def main():
    elapsed = stopwatch()
    if missing := [name for name in NEEDED if not importlib.util.find_spec(name)]:
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}: see docs/operators/gpu.md")

    import torch
    from gpu_harness import describe
    from harness import HEADER

    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no CUDA GPU; `make test` checks the kernels without one")
    # Most of the tests' time goes to compiling kernels, on the host.
    tests = ["-m", "pytest", "-q", "-m", "gpu", "--tb=short", "-n", "logical", "--maxprocesses", "14"]
    tests += [f"--ignore-glob={pattern}" for pattern in NOT_COLLECTED]
    env = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    faults = {"the tests": run(tests, TEST_SECONDS, cwd=FOLDER.parent, env=env)}
    print(f"\n{describe()}\n\n{HEADER}", flush=True)
    for name in BENCHMARKS:
        faults[name] = run([FOLDER / name], SECONDS - elapsed())
    print(f"\nThat took {elapsed():.0f} s.")
    sys.exit("; ".join(f"{name} {fault}" for name, fault in faults.items() if fault) or 0)


if __name__ == "__main__":
    parser(__doc__).parse_args()
    main()
