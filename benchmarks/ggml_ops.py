"""Every case of llama.cpp's test-backend-ops on each device. Run `make llama` first. About an hour."""

import os
import sys
from pathlib import Path

from options import parser

ROOT = Path(__file__).parents[1]
os.environ.setdefault("TWINYOKE_LLAMA", str(ROOT / "build/llama"))
sys.path.append(str(ROOT / "tests"))

from with_llama import backend_ops  # noqa: E402

if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("devices", nargs="*", default=["host:always", "cpu", "tile:float32", "tile"])
    devices = arguments.parse_args().devices
    print("| Device | Taken | Failed | Within the wider limit only | Refused |\n|---|---|---|---|---|")
    for device in devices:
        passed, refused, widened, failed = backend_ops(device)
        print(f"| `{device}` | {passed.total() + len(failed)} | {len(failed)} | {widened} | {refused} |")
        print(*failed, sep="\n", end="", file=sys.stderr, flush=True)
