"""Every check of an installation, in sections. One that fails does not stop the others."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from . import packages, paths, system
from .findings import Finding, run_check


def examine() -> dict[str, list[Finding]]:
    with _quiet():
        required = [packages.required(name) for name in packages.REQUIRED]
        optional = {
            package: run_check(package.name, partial(packages.optional, package))[0]
            for package in packages.OPTIONAL
        }
        devices = run_check("accelerator", _devices)
        usable = ["cpu", *(device.name for device in devices if device.status == "ok")]
        return {
            "system": [
                *run_check("twinyoke", system.software),
                *run_check("cpu", system.processor),
                *run_check("cpu kernels", system.kernel_target),
                *run_check("torch threads", system.torch_threads),
                *run_check("blas", system.blas),
            ],
            "devices": devices,
            "packages": required,
            "optional": list(optional.values()),
            "files": [*run_check("cache", system.cache), *run_check("profile", system.profile)],
            "operators": list(_operators(usable, optional[packages.LLAMA].status == "ok")),
        }


def _devices() -> list[Finding]:
    findings = (run_check(name, partial(system.accelerator, name))[0] for name in system.accelerators())
    return list(findings) or [system.no_accelerator()]


def _operators(devices: list[str], has_llama: bool) -> Iterator[Finding]:
    for device in devices:
        yield from run_check(f"attend on {device}", partial(paths.attention, device))
        yield from run_check(f"fuse on {device}", partial(paths.fused, device))
    yield from run_check("cholesky", paths.cholesky)
    yield from run_check("svd", partial(paths.svd, True))
    yield from run_check("svdvals", partial(paths.svd, False))
    if has_llama:
        yield from run_check("ggml host", paths.ggml)


@contextmanager
def _quiet() -> Iterator[None]:
    """Silences the operators' warnings about fallbacks, since the findings report the same."""
    log = logging.getLogger("twinyoke")
    before, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = before
