from dataclasses import replace

import pytest

from harness.report.doctor.checks import checks
from harness.report.doctor.machine import Driver, Machine, Tool, Torch
from harness.system.confinement import Means

TORCH = Torch("2.11.0+cu130", "13.0", "3.6.0")
HEALTHY = Machine(
    python="3.12.3", python_headers=True, torch=TORCH, driver=Driver("580.1", "13.0", ("H100",)), visible_devices=None,
    arch="9.0", cxx=Tool("c++", "g++ 13"), nvcc=Tool("nvcc", "13.0.88"), ninja=Tool("ninja", "1.13"), ncu="ncu",
    sanitizer="compute-sanitizer", cache="cache", cache_error="", cache_free_bytes=1 << 40,
    sandbox=Means(7, True, True),
)  # fmt: skip


def test_a_healthy_machine():
    assert {check.status for check in checks(HEALTHY)} == {"ok"}


def test_having_no_gpu_is_no_fault():
    machine = replace(HEALTHY, driver=None, torch=Torch("2.14.1+cpu", cuda_error="none"), nvcc=Tool("nvcc"))
    assert {check.status for check in checks(machine)} == {"ok", "warning"}


@pytest.mark.parametrize(
    ("difference", "name", "fix"),
    [
        ({"driver": None, "gpu_fault": "NVML fails. Restart"}, "driver", "Restart"),
        ({"nvcc": Tool("nvcc"), "torch": replace(TORCH, cuda="12.8")}, "nvcc", "conda-forge cuda-nvcc=12.8"),
        ({"nvcc": Tool("nvcc", "12.8.1")}, "nvcc", "CUDA 13.0 toolkit"),
        ({"nvcc": Tool("nvcc")}, "nvcc", "pip install"),
        ({"nvcc": Tool("nvcc", "13.0.1", "#error -- unsupported GNU version!")}, "nvcc", "too new"),
        ({"nvcc": Tool("nvcc", "13.0.1", "Unsupported gpu architecture 'sm_70'")}, "nvcc", "compute capability"),
        ({"torch": replace(TORCH, cuda="")}, "torch", "CUDA 13.0 or older"),
        ({"torch": replace(TORCH, version="2.7.1")}, "torch", "2.8 or newer"),
        ({"torch": replace(TORCH, cuda_error="No CUDA GPUs"), "visible_devices": ""}, "gpu", "CUDA_VISIBLE_DEVICES"),
        ({"cxx": Tool("c++")}, "compiler", "g++"),
        ({"ninja": Tool("ninja")}, "ninja", "pip install"),
        ({"sandbox_lacks": "Landlock", "sandbox": Means(0, False, True)}, "sandbox", "--sandbox off"),
        ({"python_headers": False}, "python", "python3-dev"),
        ({"cache_error": "Read-only file system"}, "cache", "HARNESS_CACHE_DIR"),
    ],
)
def test_each_fault_has_its_fix(difference, name, fix):
    (fault,) = [check for check in checks(replace(HEALTHY, **difference)) if check.status == "fault"]
    assert fault.name == name and fix in fault.fix


def test_a_driver_that_is_too_old_for_torch_is_named():
    machine = replace(HEALTHY, driver=Driver("550.1", "12.4", ("H100",)), torch=replace(TORCH, cuda_error="too old"))
    fault = next(check for check in checks(machine) if check.status == "fault")
    assert fault.name == "driver" and "12.4" in fault.found and "13.0" in fault.found and "torch==2.9" in fault.fix


def test_a_cache_whose_locks_other_machines_do_not_see_is_a_warning():
    (warning,) = [check for check in checks(replace(HEALTHY, cache_locks_locally=True)) if check.status != "ok"]
    assert (warning.name, warning.status) == ("cache", "warning")
