"""The GPU memory that judging a problem with a 4 GiB input and a 4 GiB output takes, over all processes.

Usage, on an otherwise idle GPU: python -m benchmarks.memory
"""

import time
from concurrent.futures import ThreadPoolExecutor

import pynvml

from harness import Evaluator, Settings

PROBLEM = """
import torch
class Model(torch.nn.Module):
    def forward(self, x):
        return torch.softmax(x, dim=1)
def get_inputs():
    return [torch.randn(1 << 17, 1 << 13)]
def get_init_inputs():
    return []
"""


def main() -> None:
    with Evaluator(Settings(device="cuda")) as evaluator, ThreadPoolExecutor(1) as pool:
        handle = pynvml.nvmlDeviceGetHandleByUUID(evaluator.card.uuid)
        idle_bytes = peak_bytes = pynvml.nvmlDeviceGetMemoryInfo(handle).used
        judged = pool.submit(evaluator.evaluate, PROBLEM, "class ModelNew(Model):\n    pass\n")
        while not judged.done():
            peak_bytes = max(peak_bytes, pynvml.nvmlDeviceGetMemoryInfo(handle).used)
            time.sleep(0.001)
    record, peak_gib = judged.result(), (peak_bytes - idle_bytes) / 2**30
    print(f"{record.card}: {record.verdict} {record.reason} in {record.duration_s:.1f} s", *record.notes, sep="\n")
    print(f"peak {peak_gib:.1f} GiB, {peak_gib / 8:.2f} times the input and output")


if __name__ == "__main__":
    main()
