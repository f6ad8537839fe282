"""A GGUF model in llama.cpp, with or without our backend: what the commands run."""

import ctypes
import functools
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np
import psutil

from twinyoke.arrays import Array

from .backend import Backend
from .bindings import llama_cpp
from .callbacks import guarded
from .registration import Registration
from .runners import Runner

BATCH = 512
_ERROR_LEVEL = 4
_errors: list[str] = []


class DeviceFailed(ValueError):
    """A callback raised. Its traceback has been shown."""


@functools.cache
def _quiet_llama() -> tuple[Any, Any]:
    """Silences llama.cpp, and keeps its errors to quote. The callback is returned to keep it alive."""
    llama = llama_cpp()

    def keep(level: int, text: bytes, _: int) -> None:
        if level == _ERROR_LEVEL:
            _errors.append(" ".join(text.decode(errors="replace").split()))

    callback = llama.llama_log_callback(guarded(keep, lambda _: None))
    llama.llama_log_set(callback, None)
    llama.llama_backend_init()
    return llama, callback


def _cause() -> str:
    if not _errors:
        return "llama.cpp gives no cause"
    return _errors[0].partition(": ")[2].removeprefix("error loading model: ")


def check_gguf(path: Path) -> None:
    if not path.is_file():
        raise ValueError(f"{path} {'is not a file' if path.exists() else 'does not exist'}")
    with path.open("rb") as file:
        start = file.read(256)
    if not start.startswith(b"GGUF"):
        text = start.removeprefix(b"\xef\xbb\xbf").lstrip()
        what = "a web page" if text.startswith(b"<") else "a Git LFS pointer" if b"git-lfs" in text else None
        detail = f", but {what}" if what else ""
        raise ValueError(f"{path} is not a GGUF file{detail if start else ': it is empty'}")


def default_threads() -> int:
    process = psutil.Process()
    allowed = len(process.cpu_affinity() or ()) if hasattr(process, "cpu_affinity") else 0
    cores = psutil.cpu_count(logical=False) or 1
    return min(cores, allowed or cores)


class Model(ExitStack):
    """A context manager. `layers` is how many go to a device with memory of its own; by default, all."""

    def __init__(
        self, path: Path, runner: Runner | None, *, layers: int | None = None, threads: int | None = None
    ) -> None:
        super().__init__()
        check_gguf(path)
        self.path, self.runner, self._layers = path, runner, layers
        self.threads = threads or default_threads()
        self.llama = _quiet_llama()[0]
        self.backend: Backend | None = None

    def __enter__(self) -> Self:
        llama = self.llama
        self._devices = (ctypes.c_void_p * 2)()
        params = llama.llama_model_default_params()
        params.devices = ctypes.addressof(self._devices)
        params.n_gpu_layers = -1 if self._layers is None else self._layers
        with ExitStack() as undo:
            if runner := self.runner:
                runner.threads = self.threads
                self.backend = undo.enter_context(Registration(runner)).backend
                self._devices[0] = self.backend.device if runner.memory else None
            _errors.clear()
            self.handle = llama.llama_model_load_from_file(bytes(self.path), params)
            if self.handle:
                undo.callback(llama.llama_model_free, self.handle)
            self.check()
            if not self.handle:
                raise ValueError(f"{self.path} cannot be loaded, and may be cut short or damaged: {_cause()}")
            if llama.llama_model_has_encoder(self.handle) or not llama.llama_model_has_decoder(self.handle):
                raise ValueError(f"{self.path} has an encoder, and the commands run decoder-only models")
            self.push(undo.pop_all())
        self.vocabulary = llama.llama_model_get_vocab(self.handle)
        self._has_tokenizer = bool(llama.llama_vocab_type(self.vocabulary))
        self.vocabulary_size: int = llama.llama_vocab_n_tokens(self.vocabulary)
        self.limit: int = llama.llama_model_n_ctx_train(self.handle)
        return self

    def check(self) -> None:
        """Raise what a callback could not."""
        if self.backend and (error := self.backend.error):
            cause = " ".join(" ".join(traceback.format_exception_only(error)).split())
            raise DeviceFailed(f"the device {self.backend.description} failed: {cause}") from error

    def encode(self, text: str) -> list[int]:
        """A model with no tokenizer, such as one of random weights, takes the bytes as its tokens."""
        content = text.encode()
        if not self._has_tokenizer:
            return [byte % self.vocabulary_size for byte in content]
        tokens = (self.llama.llama_token * (len(content) + 8))()
        count = self.llama.llama_tokenize(
            self.vocabulary, content, len(content), tokens, len(tokens), True, True
        )
        return list(tokens[: max(count, 0)])

    def is_end(self, token: int) -> bool:
        return self._has_tokenizer and bool(self.llama.llama_vocab_is_eog(self.vocabulary, token))

    def piece(self, token: int) -> bytes:
        if not self._has_tokenizer:
            return f" {token}".encode()
        size = -self.llama.llama_token_to_piece(self.vocabulary, token, None, 0, 0, False)
        buffer = ctypes.create_string_buffer(max(size, 0))
        self.llama.llama_token_to_piece(self.vocabulary, token, buffer, len(buffer), 0, False)
        return buffer.raw

    @contextmanager
    def context(
        self, tokens: int, *, flash: bool | None = None, on_node: Callable[[int], None] | None = None
    ) -> Iterator["Context"]:
        """`on_node` is shown each node of a graph before its split runs."""
        llama, params = self.llama, self.llama.llama_context_default_params()
        params.n_ctx, params.n_batch, params.n_ubatch = tokens, BATCH, BATCH
        params.n_threads = params.n_threads_batch = self.threads
        params.flash_attn_type = -1 if flash is None else int(flash)
        if runner := self.runner:
            params.offload_kqv = "SET_ROWS" in runner.selection.ops and "SET_ROWS" in runner.device.ops
        if on_node and (backend := self.backend):

            def failed(error: BaseException) -> bool:
                backend.report(error)
                return False

            show = guarded(lambda node, *_: bool(on_node(node)), failed)
            params.cb_eval = llama.ggml_backend_sched_eval_callback(show)
        _errors.clear()
        handle = llama.llama_init_from_model(self.handle, params)
        try:
            self.check()
            if not handle:
                raise ValueError(f"llama.cpp cannot make a context of {tokens} tokens: {_cause()}")
            yield Context(self, handle)
        finally:
            llama.llama_free(handle)


class Context:
    def __init__(self, model: Model, handle: Any) -> None:
        self._model, self._llama, self.handle = model, model.llama, handle

    def clear(self) -> None:
        self._llama.llama_memory_clear(self._llama.llama_get_memory(self.handle), False)

    def feed(self, tokens: Sequence[int], *, every: bool = False) -> Array:
        """The logits after the last token, or after `every` one: [tokens, vocabulary]."""
        llama, logits = self._llama, []
        for first in range(0, len(tokens), BATCH):
            chunk = tokens[first : first + BATCH]
            part = (llama.llama_token * len(chunk))(*chunk)
            batch = llama.llama_batch_get_one(part, len(part))
            if every:
                batch.logits = (ctypes.c_int8 * len(part))(*[1] * len(part))
            _errors.clear()
            status = llama.llama_decode(self.handle, batch)
            self._model.check()
            if status:
                raise ValueError(f"llama.cpp cannot run {self._model.path} (status {status}): {_cause()}")
            if not (address := llama.llama_get_logits(self.handle)):
                raise ValueError(f"{self._model.path} gives no logits: it does not generate text")
            shape = len(part) if every else 1, self._model.vocabulary_size
            logits.append(np.ctypeslib.as_array(address, shape).copy())
        return np.concatenate(logits) if every else logits[-1]
