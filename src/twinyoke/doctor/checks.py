"""Every question about an installation, in sections. One that fails leaves the others answered."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from . import packages, paths, system
from .findings import Finding, asked


def examine() -> dict[str, list[Finding]]:
    with _quiet():
        required = [packages.required(name) for name in packages.REQUIRED]
        optional = {own: asked(own.name, partial(packages.optional, own))[0] for own in packages.OPTIONAL}
        devices = asked("accelerator", _devices)
        usable = ["cpu", *(own.name for own in devices if own.status == "ok")]
        return {
            "system": [
                *asked("twinyoke", system.software),
                *asked("cpu", system.processor),
                *asked("cpu kernels", system.kernel_target),
                *asked("torch threads", system.torch_threads),
                *asked("blas", system.blas),
            ],
            "devices": devices,
            "packages": required,
            "optional": list(optional.values()),
            "files": [*asked("cache", system.cache), *asked("profile", system.profile)],
            "operators": list(_operators(usable, optional[packages.LLAMA].status == "ok")),
        }


def _devices() -> list[Finding]:
    answers = (asked(name, partial(system.accelerator, name))[0] for name in system.accelerators())
    return list(answers) or [system.no_accelerator()]


def _operators(devices: list[str], has_llama: bool) -> Iterator[Finding]:
    for device in devices:
        yield from asked(f"attend on {device}", partial(paths.attention, device))
        yield from asked(f"fuse on {device}", partial(paths.fused, device))
    yield from asked("cholesky", paths.cholesky)
    yield from asked("svd", partial(paths.svd, True))
    yield from asked("svdvals", partial(paths.svd, False))
    if has_llama:
        yield from asked("ggml host", paths.ggml)


@contextmanager
def _quiet() -> Iterator[None]:
    """The findings say what the operators would log."""
    log = logging.getLogger("twinyoke")
    before, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = before
