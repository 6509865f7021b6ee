"""Checks a machine's set-up. A `fault` is something broken; a `warning` is a feature that is not available."""

import os
import re
from collections import Counter
from dataclasses import dataclass

from harness.build.toolchain import how_to_get_nvcc
from harness.report import wording
from harness.report.doctor.machine import Machine
from harness.system.cards import old_driver_fix

OK, WARNING, FAULT = "ok", "warning", "fault"
_OLDEST_TORCH = (2, 8)
_CACHE_BYTES = 2 << 30


@dataclass(frozen=True)
class Check:
    name: str
    status: str
    found: str
    fix: str = ""


def checks(machine: Machine) -> list[Check]:
    return [
        *(check(machine) for check in (_python, _torch, _driver, _gpu, _cxx, _nvcc, _ninja, _cache, _sandbox)),
        _optional("triton", machine.torch.triton, "Triton solutions need it: pip install triton"),
        _optional("ncu", machine.ncu, "Only explain --ncu needs it. Install Nsight Compute, and put ncu on PATH."),
        _optional("sanitizer", machine.sanitizer, "Only --sanitize needs compute-sanitizer, from the CUDA toolkit."),
    ]


def _python(machine: Machine) -> Check:
    if machine.python_headers:
        return Check("python", OK, machine.python)
    return Check("python", FAULT, f"{machine.python}, without Python.h", "Install its headers: apt install python3-dev")


def _torch(machine: Machine) -> Check:
    torch = machine.torch
    if torch.import_error:
        fix = "Install it again: pip install --force-reinstall torch"
        return Check("torch", FAULT, f"does not import: {torch.import_error}", fix)
    found = f"{torch.version}, built {f'for CUDA {torch.cuda}' if torch.cuda else 'without CUDA'}"
    if _release(torch.version) < _OLDEST_TORCH:
        return Check("torch", FAULT, found, "The harness needs 2.8 or newer: pip install --upgrade torch")
    if machine.driver and not torch.cuda:
        return Check("torch", FAULT, found, f"Install a build for CUDA {machine.driver.cuda} or older, to use the GPU.")
    return Check("torch", OK, found)


def _driver(machine: Machine) -> Check:
    driver, needed = machine.driver, machine.torch.cuda
    if driver is None and machine.gpu_fault:
        return Check("driver", FAULT, "does not work", f"{machine.gpu_fault}.")
    if driver is None and not (machine.torch.cuda_error or machine.torch.import_error):
        return Check("driver", WARNING, "CUDA works, but NVML does not", "Runs cannot see a throttled or shared card.")
    if driver is None:
        fix = "If this machine has an NVIDIA card, install its driver; in a container, pass --gpus all."
        return Check("driver", WARNING, "no NVIDIA driver answers", fix)
    found = f"{driver.version}, for CUDA up to {driver.cuda}"
    is_older = _release(needed)[:1] > _release(driver.cuda)[:1]
    if is_older and machine.torch.cuda_error:  # with NVIDIA's compatibility package, torch runs all the same
        return Check("driver", FAULT, f"{found}, but torch is built for CUDA {needed}", old_driver_fix(driver.cuda))
    return Check("driver", OK, found)


def _gpu(machine: Machine) -> Check:
    if not (machine.driver or machine.torch.cuda_error or machine.torch.import_error):
        return Check("gpu", OK, f"compute capability {machine.arch}; torch ran a kernel")
    if not machine.driver and machine.gpu_fault:
        return Check("gpu", WARNING, "unknown", "Runs stop until the driver works, unless they have --device cpu.")
    if not (machine.driver and machine.driver.cards):
        return Check("gpu", WARNING, "none", "Runs use the CPU. CUDA solutions are compiled, and marked needs_gpu.")
    found = ", ".join(f"{number} x {name}" for name, number in Counter(machine.driver.cards).items())
    error = machine.torch.import_error or machine.torch.cuda_error
    if not error:
        return Check("gpu", OK, f"{found}, compute capability {machine.arch}; torch ran a kernel")
    if "no kernel image" in error:
        fix = f"Install a torch that is built for compute capability {machine.arch}."
    elif machine.gpu_fault:
        fix = f"Runs stop, because {machine.gpu_fault}."
    elif machine.visible_devices is not None:
        fix = f"CUDA_VISIBLE_DEVICES is {machine.visible_devices!r}. Unset it, or name a card that nvidia-smi -L lists."
    else:
        fix = "Fix any fault above. If there is none, check with nvidia-smi whether the card is full or in use."
    return Check("gpu", FAULT, f"{found}; torch cannot run a kernel: {error}", fix)


def _cxx(machine: Machine) -> Check:
    cxx = machine.cxx
    if not cxx.version:
        return Check("compiler", FAULT, f"{cxx.name} does not run", "Install one (apt install g++), or set CXX to one.")
    if cxx.error:
        fix = "Recent torch compiles as C++20. Install g++ 11 or newer, and set CXX to it."
        return Check("compiler", FAULT, f"{cxx.version} cannot compile: {cxx.error}", fix)
    return Check("compiler", OK, cxx.version)


def _nvcc(machine: Machine) -> Check:
    nvcc, wanted, driver = machine.nvcc, machine.torch.cuda, machine.driver
    install = how_to_get_nvcc(wanted)
    if not nvcc.version:
        return Check("nvcc", FAULT if driver else WARNING, "not found, so no CUDA is compiled", install)
    found = f"{nvcc.version} ({os.path.realpath(nvcc.name)})"
    if nvcc.error:
        if re.search(r"unsupported (GNU|clang) version", nvcc.error):
            fix = "The host compiler is too new for this nvcc. Install an older one, and set CC and CXX to it."
        elif "architecture" in nvcc.error:
            fix = f"Install a CUDA toolkit that supports compute capability {machine.arch}, and set CUDA_HOME to it."
        else:
            fix = f"nvcc needs a working gcc (or CC) and its own headers. If those are missing: {install}"
        return Check("nvcc", FAULT, f"{found} cannot compile: {nvcc.error}", fix)
    if wanted and _release(nvcc.version)[0] != _release(wanted)[0]:
        return Check("nvcc", FAULT, f"{found}, but torch is built for CUDA {wanted}", install)
    if driver and _release(nvcc.version) > _release(driver.cuda):
        fix = (
            f"Kernels built for another card will not load. Upgrade the driver, or use the CUDA {driver.cuda} toolkit."
        )
        return Check("nvcc", WARNING, f"{found}, newer than the driver's CUDA {driver.cuda}", fix)
    return Check("nvcc", OK, f"{found} compiled a kernel for compute capability {machine.arch}")


def _ninja(machine: Machine) -> Check:
    if machine.ninja.version:
        return Check("ninja", OK, machine.ninja.version)
    return Check("ninja", FAULT, "does not run", "Install it: pip install --force-reinstall ninja")


def _cache(machine: Machine) -> Check:
    fix = "Set HARNESS_CACHE_DIR to a folder that you can write and lock, with a few GiB free."
    if machine.cache_error:
        return Check("cache", FAULT, f"cannot write {machine.cache}: {machine.cache_error}", fix)
    found = f"{machine.cache}, {wording.size(machine.cache_free_bytes)} free"
    if machine.cache_locks_locally:
        fix = "If other machines use it too, set HARNESS_CACHE_DIR to a folder on a local disk."
        return Check("cache", WARNING, f"{found}, mounted with locks that only this machine sees", fix)
    return (
        Check("cache", OK, found) if machine.cache_free_bytes >= _CACHE_BYTES else Check("cache", WARNING, found, fix)
    )


def _sandbox(machine: Machine) -> Check:
    means = machine.sandbox
    if machine.sandbox_lacks or means is None:
        fix = "Runs stop unless they have --sandbox off, which is for code that you trust."
        return Check("sandbox", FAULT, f"cannot be enforced: it needs {machine.sandbox_lacks}", fix)
    used = [f"Landlock {means.landlock}"] * bool(means.landlock) + ["namespaces"] * means.namespaces
    found = f"auto and strict are enforced, by {', '.join(used)} and seccomp"
    if not means.namespaces:
        found += "; without namespaces, a solution's TMPDIR stands in for /tmp"
    if not means.supervisor:
        fix = "A solution's child processes cannot start CUDA, and it may be unable to end them. That needs Linux 5.9."
        return Check("sandbox", WARNING, f"{found}; seccomp has no notifications here", fix)
    return Check("sandbox", OK, found)


def _optional(name: str, found: str, fix: str) -> Check:
    return Check(name, OK, found) if found else Check(name, WARNING, "not found", fix)


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
