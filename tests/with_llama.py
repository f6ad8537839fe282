"""The llama.cpp that `prepare_llama.py` has built in TWINYOKE_LLAMA."""

import http.client
import json
import os
import re
import socket
import subprocess
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from twinyoke.ggml.library import build_library

FOLDER = Path(os.environ.get("TWINYOKE_LLAMA", ""))
EXAMPLE = str(Path(__file__).parents[1] / "examples/ggml_numpy_device.py")
BFLOAT16_LIMIT = (4 * 2.0**-8) ** 2
"""Four roundings, as a normalized mean squared error. llama.cpp's limits are mostly float32's."""


def smollm2(kind):
    return FOLDER / f"models/smollm2-{kind}.gguf"


def stock(program, *arguments, device=None, **variables):
    """`subprocess` arguments for one of llama.cpp's programs. Our backend is loaded only with a `device`."""
    environment = {name: value for name, value in os.environ.items() if name != "GGML_BACKEND_PATH"}
    if device:
        environment |= {"GGML_BACKEND_PATH": str(build_library()), "TWINYOKE_GGML_DEVICE": str(device)}
    command = [FOLDER / "native/bin" / program, *map(str, arguments)]
    return {"args": command, "env": environment | variables, "text": True, "errors": "replace"}


def call(program, *arguments, **options):
    return subprocess.run(**stock(program, *arguments, **options), capture_output=True, check=False)


def completion(path, prompt):
    """Six tokens from the llama-server at a socket file; None while it is loading."""
    connection = http.client.HTTPConnection("localhost")
    with socket.socket(socket.AF_UNIX) as connection.sock:
        connection.sock.settimeout(120)
        if connection.sock.connect_ex(str(path)):
            return None
        connection.request(
            "POST", "/completion", json.dumps({"prompt": prompt, "n_predict": 6, "temperature": 0})
        )
        answer = json.load(connection.getresponse())
        return answer if "content" in answer else None


def quantized(path, kind):
    result = path.with_stem(f"{path.stem}-{kind}")
    done = call("llama-quantize", path, result, kind)
    assert done.returncode == 0, done.stderr
    return result


class Cases(NamedTuple):
    passed: Counter
    refused: int
    widened: int
    """Cases that failed llama.cpp's limit but passed BFLOAT16_LIMIT."""
    failed: list[str]


def backend_ops(device, *arguments):
    """llama.cpp's own test of a backend against its CPU."""
    done = call("test-backend-ops", "-b", "twinyoke", *arguments, device=device)
    assert "Traceback" not in done.stderr and "tests passed" in done.stdout, done.stderr[-3000:]
    lines = re.sub(r"\x1b\[[\d;]*m", "", done.stdout).partition("tests passed")[0].splitlines()
    missed = [line for line in lines if line.endswith("FAIL")]
    assert missed or done.returncode == 0
    widened = [line for line in missed if device == "tile" and _is_rounding(line)]
    passed = [line for line in lines if line.endswith("): OK")] + widened
    return Cases(
        Counter(re.search(r"  (\w+)\(", line)[1] for line in passed),
        sum("not supported" in line for line in lines),
        len(widened),
        [line for line in missed if line not in widened],
    )


def _is_rounding(line):
    errors = [float(error) for error in re.findall(r"ERR = (\S+) >", line)]
    return errors and max(errors) <= BFLOAT16_LIMIT and not re.search("mismatch|NaN|compare failed", line)
