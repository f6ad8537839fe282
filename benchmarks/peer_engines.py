"""Other ways to run a model on a CPU, each in a process of its own. A run gives (prefill, decode) seconds."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from harness import THREADS

DECODED = 32

_OPENVINO = """
import importlib.util, json, sys
if importlib.util.find_spec("openvino_telemetry"):
    sys.exit("OpenVINO would send telemetry: pip uninstall openvino-telemetry from its environment")
import numpy as np, openvino as ov, openvino_genai as genai
folder, threads, decoded, tokens, out = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), *sys.argv[4:]
ids = np.load(tokens)
if out:
    request = ov.Core().compile_model(f"{folder}/openvino_model.xml", "CPU").create_infer_request()
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "beam_idx": np.zeros(1, np.int32)}
    np.save(out, request.infer(inputs | {"position_ids": np.arange(ids.size)[None]})["logits"][0])
else:
    pipeline = genai.LLMPipeline(folder, "CPU", INFERENCE_NUM_THREADS=threads, ENABLE_HYPER_THREADING=True)
    options = {"max_new_tokens": decoded + 1, "ignore_eos": True, "do_sample": False}
    # The warm-up has other tokens, which its prefix cache cannot reuse.
    pipeline.generate(ov.Tensor(ids[:, :-65:-1].copy()), **options)
    metrics = pipeline.generate(ov.Tensor(ids), **options).perf_metrics
    print(json.dumps([metrics.get_ttft().mean / 1e3, metrics.get_tpot().mean / 1e3]))
"""
_LLAMA_LOGITS = """
import contextlib, sys, llama_cpp, numpy as np, twinyoke.ggml
gguf, cache, plan, tokens, out = sys.argv[1:]
ids, kind = np.load(tokens)[0].tolist(), getattr(llama_cpp, f"GGML_TYPE_{cache.upper()}")
options = {"logits_all": True, "flash_attn": True, "type_k": kind, "type_v": kind, "verbose": False}
with twinyoke.ggml.register(plan=plan) if plan else contextlib.nullcontext():
    model = llama_cpp.Llama(gguf, n_ctx=len(ids), n_threads_batch=2, **options)
    model.eval(ids)
    np.save(out, model.scores[: len(ids)])
    model.close()
"""


def _output(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    if done.returncode:
        raise SystemExit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def _with_files(tokens, call):
    """`call` gets a file of the tokens, and the name of a file in which it may leave logits."""
    with tempfile.TemporaryDirectory() as folder:
        given, logits = Path(folder, "tokens.npy"), Path(folder, "logits.npy")
        np.save(given, tokens[None].numpy())
        printed = call(given, logits)
        return np.load(logits) if logits.exists() else json.loads(printed.splitlines()[-1])


def llama_logits(gguf, bindings, tokens, cache="f16", plan=""):
    """`bindings` is a folder with llama-cpp-python. With a `plan`, our backend runs."""
    command, environment = (
        (sys.executable, "-c", _LLAMA_LOGITS, gguf, cache, plan),
        {"PYTHONPATH": str(bindings)},
    )
    return _with_files(tokens, lambda *files: _output(*command, *files, env=os.environ | environment))


class OpenVino:
    name = "OpenVINO GenAI, int8 weights"

    def __init__(self, python, folder):
        self._command = python, "-c", _OPENVINO, folder, THREADS, DECODED

    def run(self, tokens):
        return _with_files(tokens, lambda given, _: _output(*self._command, given, ""))

    def logits(self, tokens):
        return _with_files(tokens, lambda *files: _output(*self._command, *files))


class LlamaBench:
    """It times random tokens, and samples none. `bindings` is a folder with llama-cpp-python.

    `variables` are added to its environment.
    """

    def __init__(self, name, command, gguf, bindings=None, **variables):
        self.name, self._command, self._gguf, self._bindings = name, shlex.split(command), gguf, bindings
        self._environment = os.environ | variables
        usage = subprocess.run(
            [self._command[0], "--help"], capture_output=True, text=True, check=False
        ).stdout
        self._is_mainline = "--n-depth" in usage

    def run(self, tokens):
        count, common = len(tokens), ("-m", self._gguf, "-t", THREADS, "-r", 1, "-o", "json")
        # A warm-up repeats the whole prefill, which only a short one needs.
        if self._is_mainline:
            cold = ["--no-warmup"] * (count > 512)
            calls = ["-p", count, "-n", 0, *cold], ["-p", 0, "-n", DECODED, "-d", count]
        else:
            calls = [["-p", count, "-n", 0, "-gp", f"{count},{DECODED}", "-w", int(count <= 512)]]
        prefill, decode = (
            row
            for call in calls
            for row in json.loads(_output(*self._command, *common, *call, env=self._environment))
        )
        return count / prefill["avg_ts"], 1 / decode["avg_ts"]

    def logits(self, tokens):
        return self._bindings and llama_logits(self._gguf, self._bindings, tokens)
