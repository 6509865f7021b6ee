"""Whose a GPU kernel is, by the files of this process. None of it needs a GPU."""

import ctypes
import re
import shutil
import subprocess

import pytest
import torch

from harness.engine.device import kernel_files


@pytest.fixture(autouse=True)
def nothing_known(monkeypatch):
    monkeypatch.setattr(kernel_files, "_is_own", {})


def test_what_a_library_makes_as_it_runs_is_not_own():
    names = [
        "Memcpy DtoD (Device -> Device)",
        "triton_poi_fused_add_mul_0",
        "nvjet_tst_128x256_64x4_2x1_v_bz_coopA_TNN",
    ]
    names += ["cutlass3x_sm100_tensorop_s256x256x16gemm_f16_f16_f32_f16_f16_256x256x64_0_tnn_align8_2sm"]
    assert kernel_files.own_among(names) == set()


def test_a_kernel_that_is_in_no_file_is_own_whatever_words_its_name_has():
    names = {"gemvKernel", "convolve", "faster_than_cublas_gemm", "ampere_sgemm_96x96_mine", "triton_softmax"}
    assert kernel_files.own_among(names) == names


@pytest.mark.parametrize("pattern", [rb"ampere_bf16_s16816gemm\w+", rb"turing_fp16\w+", rb"_Z\w*gemv2T_kernel\w+"])
def test_a_kernel_in_the_file_of_cublas_is_not_own(pattern):
    files = [file for file in kernel_files._loaded() if "/libcublas" in file]
    found = next(filter(None, (re.search(rb"\0(%s)\0" % pattern, kernel_files._constants(f)) for f in files)), None)
    if found is None:
        pytest.skip("this torch has no cuBLAS with such a kernel")
    assert kernel_files.own_among([torch._C._demangle(found[1].decode())]) == set()


def test_a_triton_kernel_is_own_unless_inductor_wrote_it():
    triton = pytest.importorskip("triton")

    def triton_poi_fused_relu_7():
        pass

    def triton_poi_fused_relu_8():
        pass

    triton_poi_fused_relu_8.__module__ = "torch._inductor.runtime.compile_tasks.c123"
    kernels = [triton.JITFunction(function) for function in (triton_poi_fused_relu_7, triton_poi_fused_relu_8)]
    assert kernel_files.own_among(kernel.__name__ for kernel in kernels) == {"triton_poi_fused_relu_7"}


@pytest.mark.slow
def test_a_kernel_in_a_file_of_its_own_is_own_whatever_its_name(tmp_path):
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    (tmp_path / "mine.cu").write_text("""
        namespace cudnn { namespace { template <int N> __global__ void gemvKernel(float* x) { *x = N; } } }
        extern "C" __global__ void nvjet_mine(float* x) { *x = 1; }
        void launch(float* x) { cudnn::gemvKernel<4><<<1, 1>>>(x); }
    """)
    subprocess.run(["nvcc", "-shared", "-Xcompiler=-fPIC", "mine.cu", "-o", "mine.so"], cwd=tmp_path, check=True)
    ctypes.CDLL(str(tmp_path / "mine.so"))
    own = {"void cudnn::(anonymous namespace)::gemvKernel<4>(float*)", "nvjet_mine"}
    assert kernel_files.own_among([*own, "nvjet_theirs"]) == own
