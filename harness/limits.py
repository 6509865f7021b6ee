"""Fixed bounds on what a solution may bring or send. Time and memory are in `Settings`."""

SOURCE_BYTES = 8 << 20
PRINTED_BYTES = 256 << 20
KEPT_LOG_BYTES = 256 << 10
MESSAGE_BYTES = 16 << 20
OUTPUT_LEAVES = 10_000
REASON_CHARACTERS = 2_000
