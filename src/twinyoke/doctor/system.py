"""The processor, the devices, and twinyoke's own files. Each check imports only what it needs."""

import os
import platform
import tempfile
from collections.abc import Iterator

from .findings import Finding
from .packages import version_of


def software() -> Iterator[Finding]:
    yield Finding("twinyoke", "ok", version_of("twinyoke", "twinyoke"))
    yield Finding("python", "ok", f"{platform.python_version()} on {platform.system()} {platform.machine()}")


def processor() -> Iterator[Finding]:
    import llvmlite.binding as llvm
    import psutil

    from twinyoke.kernels.cpu.target import BYTE_TARGETS, TARGETS, host_targets

    memory = f"{psutil.virtual_memory().total / 1e9:.0f} GB"
    yield Finding("cpu", "ok", f"{llvm.get_host_cpu_name()}, {os.cpu_count()} logical cores, {memory}")
    targets = host_targets(TARGETS + BYTE_TARGETS)
    features = dict.fromkeys(name for target in targets for name in target.features)
    yield Finding("cpu features", "ok" if features else "slow", " ".join(features) or "none that kernels use")


def kernel_target() -> Finding:
    from twinyoke.kernels.cpu.target import host_target, host_targets

    if not (target := host_target()):
        return Finding("cpu kernels", "slow", "none", "this CPU can run no kernel target")
    names = ", ".join(target.name for target in host_targets())
    why = "TWINYOKE_CPU names it" if os.environ.get("TWINYOKE_CPU") else "the best"
    return Finding("cpu kernels", "ok", target.name, f"{why}, of {names}")


def torch_threads() -> Finding:
    import torch

    return Finding("torch threads", "ok", str(torch.get_num_threads()), "for attention, `fuse` and models")


def blas() -> Iterator[Finding]:
    import scipy.linalg  # noqa: F401  (It loads the BLAS that is asked.)
    import threadpoolctl

    from twinyoke.planning.threads import blas_threads

    yield Finding("blas threads", "ok", str(blas_threads()), "for linear algebra")
    libraries = dict.fromkeys(
        " ".join(filter(None, (pool["internal_api"], pool["version"], pool.get("architecture"))))
        for pool in threadpoolctl.threadpool_info()
        if pool["user_api"] == "blas"
    )
    yield Finding("blas", "ok", ", ".join(libraries) or "not identified")


def accelerators() -> list[str]:
    from twinyoke.devices.torch_device import present

    return present()


def no_accelerator() -> Finding:
    import torch

    built = torch.accelerator.current_accelerator()
    why = f"torch is built for {built.type}, and sees no such device" if built else "torch is a CPU build"
    return Finding("accelerator", "missing", "none", why)


def accelerator(name: str) -> Finding:
    import torch

    from twinyoke.devices.torch_device import usable_device

    if (device := usable_device(name)).type != "cuda":
        return Finding(name, "ok", f"a torch device of type {device.type}")
    gpu = torch.cuda.get_device_properties(device)
    size = f"{gpu.total_memory / 1e9:.0f} GB"
    return Finding(name, "ok", f"{gpu.name}, compute capability {gpu.major}.{gpu.minor}, {size}")


def cache() -> Finding:
    from twinyoke.files import cache_folder

    folder = cache_folder().absolute()
    try:
        nearest = next(path for path in (folder / "kernels", folder, *folder.parents) if path.exists())
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        why = f"it cannot be written ({error.strerror}), so every run compiles; set TWINYOKE_CACHE to another"
        return Finding("cache", "broken", str(folder), why)
    sizes = [file.stat().st_size for file in folder.glob("kernels/*.bin")]
    content = f"compiled kernels: {len(sizes)}, in {sum(sizes) / 1e6:.1f} MB"
    return Finding("cache", "ok", str(folder), f"{content}; it is safe to delete")


def profile() -> Finding:
    from twinyoke.planning import profiles

    advice = "`twinyoke calibrate` measures this machine's"
    try:
        path, machine = profiles.read_local_profile()
    except (FileNotFoundError, NotADirectoryError):
        return Finding("profile", "missing", "assumed rates", advice)
    except profiles.OtherCpu as error:
        return Finding("profile", "missing", "assumed rates", f"{error}; {advice}")
    except (ValueError, OSError) as error:
        return Finding(
            "profile", "broken", "assumed rates", f"{error}; `twinyoke calibrate` writes a new one"
        )
    return Finding("profile", "ok", str(path), machine.source)
