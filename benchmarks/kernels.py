"""The shipped kernels against the card's limits, which are measured in the same run.

Usage, on an otherwise idle Hopper card: python -m benchmarks.kernels [copies] [headline]

`copies`: the kernels that only move memory, against a plain copy of as many bytes, both by the harness's GPU time.
`headline`: `hopper_wgmma` under `triton.testing.do_bench`, against the copy bandwidth and the fp16 rate.
"""

import argparse
import runpy
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from harness import Evaluator, Record, Settings

ROOT = Path(__file__).parent.parent
HEADLINE_SHAPES = [(32, 256, 4096), (29, 256, 4327)]
TAPS, DILATION = 3, 128
MOVED_BYTES = {  # read and written, at the nominal shape
    "residual_rms_norm_bf16": 4096 * 4096 * 8,
    "instance_norm_tracked": 16 * 64 * 128 * 128 * 8,
    "rms_norm_fp8_quant": 8192 * 4096 * 3,
}
COPY = """
import torch
class Model(torch.nn.Module):
    def forward(self, x):
        return x.clone()
def get_inputs():
    return [torch.randn({floats})]
def get_init_inputs():
    return []
"""


def judged(evaluator: Evaluator, problem: str, solution: str) -> Record:
    if (record := evaluator.evaluate(problem, solution)).verdict != "correct":
        raise SystemExit(f"{record.verdict}: {record.reason}")
    return record


def gpu_us(record: Record) -> float:
    """At the nominal shape."""
    if (time_us := record.timings[0].gpu_us) is None:
        raise SystemExit("No GPU time could be taken. Stop any profiler that uses CUPTI, and run again.")
    return time_us


def copies() -> None:
    with Evaluator(Settings(device="cuda", mode="eval", rank="gpu")) as evaluator:
        for name, moved_bytes in MOVED_BYTES.items():
            text = (ROOT / "problems" / f"{name}.py").read_text(encoding="utf-8")
            kernel = judged(evaluator, text, text)
            copy = judged(evaluator, COPY.format(floats=moved_bytes // 8), "ModelNew = Model")
            kernel_us, copy_us = gpu_us(kernel), gpu_us(copy)
            cautions = ", ".join(caution.kind for caution in kernel.cautions) or "no caution"
            print(f"{name}, eval: {kernel_us:.1f} us, {kernel_us / copy_us:.2f}x a copy's {copy_us:.1f}; {cautions}")


def median_us(work: Callable[[], object]) -> float:
    from triton.testing import do_bench

    return 1e3 * float(do_bench(work, return_mode="median"))


@torch.no_grad()
def headline(solution: Path = ROOT / "solutions" / "bn_relu_dilated_conv1d" / "hopper_wgmma.py") -> None:
    side = 8192
    matrices = torch.randn(16, side, side, dtype=torch.float16, device="cuda")
    bytes_per_us = matrices.nbytes / median_us(partial(matrices[8:].copy_, matrices[:8]))
    flops_per_us = 2 * side**3 / median_us(partial(torch.mm, matrices[0], matrices[1]))
    print(f"{torch.cuda.get_device_name()}: {bytes_per_us / 1e6:.2f} TB/s, {flops_per_us / 1e6:.0f} TFLOP/s")
    model_class = runpy.run_path(str(solution))["ModelNew"]
    for shape in HEADLINE_SHAPES:
        x, model = torch.randn(shape, device="cuda"), model_class(shape[1], TAPS, DILATION).cuda()
        read_us, multiply_us = x.nbytes / bytes_per_us, 2 * x.numel() * shape[1] * TAPS / flops_per_us
        for mode in ("train", "eval"):
            floor_us = max(2 * read_us, multiply_us) + read_us * (mode == "train")
            time_us = median_us(partial(model.train(mode == "train"), x))
            print(f"{shape}, {mode}: {time_us:.1f} us, {time_us / floor_us:.2f}x a floor of {floor_us:.1f}")


def main() -> None:
    # In this order, since `headline` leaves this process on the card.
    parts: dict[str, Callable[[], None]] = {"copies": copies, "headline": headline}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART")
    chosen = parser.parse_args().parts or list(parts)
    if unknown := set(chosen) - set(parts):
        parser.error(f"there is no part {', '.join(unknown)}")
    for name in sorted(chosen):
        parts[name]()


if __name__ == "__main__":
    main()
