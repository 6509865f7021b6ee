"""The files of SOL-ExecBench, FlashInfer Trace and KernelBench-Hard, read where they lie."""

SOL_EXECBENCH, FLASHINFER, KERNELBENCH_HARD = "SOL-ExecBench", "FlashInfer", "KernelBench-Hard"
