"""What users of KernelBench and PopcornBench rely on: their API, their result files and their imports."""
