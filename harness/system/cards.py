"""Which devices this machine has, learned without importing torch or starting CUDA in this process."""

import contextlib
import os
import platform
import re
from dataclasses import dataclass
from functools import cache
from importlib import metadata, util
from pathlib import Path

import pynvml

from harness.errors import HarnessError, UsageError
from harness.system import back_ends, cuda_devices
from harness.system.notices import say_once

_ARCH_WITHOUT_A_GPU = "9.0"
_NO_DRIVER = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
_MIG_ADVICE = "a card is in MIG mode. Name an instance from `nvidia-smi -L` in CUDA_VISIBLE_DEVICES, or make one"


@dataclass(frozen=True)
class Card:
    device: str  # "cpu" or "cuda"
    name: str
    arch: str  # what CUDA sources are compiled for
    uuid: str = ""  # also the value of CUDA_VISIBLE_DEVICES
    memory_bytes: int = 0


@dataclass(frozen=True)
class Search:
    """The GPUs that torch could use, in CUDA's order, or why there are none."""

    cards: tuple[Card, ...] = ()
    why_none: str = ""
    is_fault: bool = False  # the machine has a GPU, and it does not work


def find_cards(device: str) -> tuple[Card, ...]:
    """The cards that a run with `--device` uses. They are all of one model, so their results can be ranked."""
    search = search_for_gpus()
    if device != "cpu":
        if search.cards:
            return tuple(card for card in search.cards if card.name == search.cards[0].name)
        if search.is_fault:
            raise HarnessError(f"The GPU cannot be used: {search.why_none}. To run without it, use --device cpu.")
        if device == "cuda":
            raise UsageError(
                f"--device cuda needs an NVIDIA GPU and a CUDA build of torch, but {search.why_none}. "
                "Run the doctor command for the fix, or use --device cpu."
            )
        say_once(f"Running on the CPU, because {search.why_none}.")
    return (Card("cpu", _processor_name(), search.cards[0].arch if search.cards else _ARCH_WITHOUT_A_GPU),)


def gpus() -> tuple[Card, ...]:
    """The GPUs that torch could use, respecting CUDA_VISIBLE_DEVICES."""
    return search_for_gpus().cards


def search_for_gpus() -> Search:
    """NVML answers at once. CUDA itself is asked where NVML fails, or cannot know what CUDA will show."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not torch_cuda_version():
        return Search(why_none="this torch is built without CUDA")
    if visible is not None and not re.match(r"\s*(\d|GPU-|MIG-)", visible):
        return _all_hidden(visible)
    try:
        pynvml.nvmlInit()
        handles = list(map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount())))
        if not handles:
            return Search(why_none="the NVIDIA driver finds no GPU")
        if any(map(_is_in_mig_mode, handles)):
            return _search_with_cuda(visible, _MIG_ADVICE)
        if not (
            _order_is_known(len(handles), visible) and _driver_supports_torch(pynvml.nvmlSystemGetCudaDriverVersion())
        ):
            return _search_with_cuda(visible, "")
        cards = _chosen(list(map(_describe, handles)), visible)
    except pynvml.NVMLError as error:
        search = _search_with_cuda(visible, _nvml_advice(error))
        if error.value in _NO_DRIVER and not _ask_cuda(visible, os.environ.get("CUDA_DEVICE_ORDER")).devices:
            return Search(why_none=f"no NVIDIA driver answers ({error})")
        return search
    return Search(cards) if cards else _all_hidden(visible)


def _search_with_cuda(visible: str | None, nvml_advice: str) -> Search:
    """`nvml_advice` is what NVML found to be wrong or unusual, with its fix."""
    listing = _ask_cuda(visible, os.environ.get("CUDA_DEVICE_ORDER"))
    if listing.devices and not _driver_supports_torch(listing.cuda):
        return Search(why_none=_old_driver(listing.cuda), is_fault=True)
    if listing.devices:
        return Search(tuple(Card("cuda", d.name, d.arch, d.uuid, d.memory_bytes) for d in listing.devices))
    if listing.error == cuda_devices.NO_DEVICE and visible is not None and not nvml_advice:
        return _all_hidden(visible)
    advice = nvml_advice or "NVML finds a GPU. In a container, NVIDIA_DRIVER_CAPABILITIES must include compute"
    return Search(why_none=f"CUDA does not start ({listing.error}), and {advice}", is_fault=True)


def _all_hidden(visible: str | None) -> Search:
    return Search(why_none=f"CUDA_VISIBLE_DEVICES is {visible!r}, which names no GPU of this machine")


def _driver_supports_torch(driver_cuda: int) -> bool:
    """Whether a driver for this CUDA version, 12080 for 12.8, runs this torch. Minor versions are compatible."""
    return driver_cuda // 1000 >= int(torch_cuda_version().partition(".")[0])


def old_driver_fix(driver_cuda: str) -> str:
    if not driver_cuda.startswith("12."):
        return "Upgrade the driver"
    return "Upgrade the driver, or install a torch built for CUDA 12, as with pip install 'torch==2.9.*'"


@cache
def torch_cuda_version() -> str:
    """The CUDA version that torch was built for; empty for a build without CUDA."""
    spec = util.find_spec("torch")
    if spec is None or spec.origin is None:
        return ""
    found = re.search(r"^cuda\b.*= *'([\d.]+)'", Path(spec.origin).with_name("version.py").read_text(), re.MULTILINE)
    return found[1] if found else ""


def software_versions(card: Card) -> dict[str, str]:
    versions = {"python": platform.python_version(), "cuda": torch_cuda_version()}
    versions["back_ends"] = " ".join(back_ends.installed())
    for package in ("torch", "triton"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    if card.device == "cuda":
        versions["driver"] = "unknown"
        with contextlib.suppress(pynvml.NVMLError):
            versions["driver"] = pynvml.nvmlSystemGetDriverVersion()
    return versions


@cache
def _ask_cuda(*variables: str | None) -> cuda_devices.Listing:
    """Once for each value of the variables that it depends on, since starting CUDA takes up to seconds."""
    return cuda_devices.ask()


def _nvml_advice(error: pynvml.NVMLError) -> str:
    fix = {
        pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "The driver was upgraded while it was loaded: restart the machine",
        pynvml.NVML_ERROR_NO_PERMISSION: "This user or container needs access to /dev/nvidia*",
    }.get(error.value, "See what nvidia-smi says; restarting the container or the machine often helps")
    return f"NVML fails too ({error}). {fix}"


def _old_driver(driver_cuda: int) -> str:
    version = f"{driver_cuda // 1000}.{driver_cuda % 1000 // 10}"
    return (
        f"torch is built for CUDA {torch_cuda_version()}, and the driver runs only {version}. {old_driver_fix(version)}"
    )


def _is_in_mig_mode(handle: object) -> bool:
    try:
        return bool(pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE)
    except pynvml.NVMLError:  # a card that has no MIG
        return False


def _order_is_known(count: int, visible: str | None) -> bool:
    """NVML promises no order for its cards, and CUDA puts the fastest first."""
    return count == 1 or (visible is not None and all(entry.strip().startswith("GPU-") for entry in visible.split(",")))


def _chosen(cards: list[Card], visible: str | None) -> tuple[Card, ...]:
    if visible is None:
        return tuple(cards)
    chosen = []
    for entry in map(str.strip, visible.split(",")):
        matches = [c for i, c in enumerate(cards) if entry == str(i) or (len(entry) > 4 and c.uuid.startswith(entry))]
        if not matches:  # CUDA stops at the first entry that it does not know
            break
        chosen.append(matches[0])
    return tuple(dict.fromkeys(chosen))


def _describe(handle: object) -> Card:
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    memory_bytes = int(pynvml.nvmlDeviceGetMemoryInfo(handle).total)
    name, uuid = pynvml.nvmlDeviceGetName(handle), pynvml.nvmlDeviceGetUUID(handle)
    return Card("cuda", name, f"{major}.{minor}", uuid, memory_bytes)


def _processor_name() -> str:
    found = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text("utf-8"), re.MULTILINE)
    return f"CPU ({found[1].strip() if found else platform.machine()})"
