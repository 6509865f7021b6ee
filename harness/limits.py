"""Fixed bounds on what a solution may bring or send. Time and memory are in `Settings`."""

SOURCE_BYTES = 8 << 20
PRINTED_BYTES = 256 << 20
KEPT_PRINTED_BYTES = 16 << 10
KEPT_LOG_BYTES = 2 << 20  # of a compiler's output or a traceback
TOOL_OUTPUT_BYTES = 4 << 20
MESSAGE_BYTES = 16 << 20
OUTPUT_LEAVES = 10_000
REASON_CHARACTERS = 2_000
LEAST_REFERENCE_S = 60.0  # however short the timeout, a call of the reference gets this long
DEPENDENCIES = 2_000  # files and packages of one result
SLOW_S = 10.0  # a solution that needs longer may be ended for the sake of others, and run again last
DISK_BYTES, FILES = 4 << 30, 100_000  # in a solution's scratch folder, and again in its own caches
PROCESSES, PROCESSES_PER_CORE, THREADS_PER_PROCESS = 256, 2, 16  # the last as an average over all that it may have
STOPPED_S = 5.0  # a judge or a fork server that was stopped from outside is resumed after this
