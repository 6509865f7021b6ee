"""Picks the command, and turns the harness's own failures into exit statuses."""

import gc
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from harness.errors import HarnessError, UsageError
from harness.system.paths import bytecode_dir

COMMANDS = {
    "new": "write a working solution to start from",
    "explain": "say why a solution failed, or why it is slow",
    "history": "list a solution's attempts, or write the best one back",
    "sweep": "judge solutions at many sizes and precisions, and plot their times",
    "compare": "say which of two solutions or result folders is faster",
    "audit": "check that problems can tell right solutions from lazy ones",
    "score": "fast_p, the geometric mean and pass@k of a results folder",
    "serve": "judge over HTTP, for trainers and for --server",
    "doctor": "check the driver, the compilers and torch against each other",
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    command = arguments.pop(0) if arguments and arguments[0] in COMMANDS else "run"
    if sys.pycache_prefix is None and (folder := bytecode_dir()):
        sys.pycache_prefix, sys.dont_write_bytecode = str(folder), False
    gc.set_threshold(200_000)  # at the usual 700, a third of a run over many results goes to looking for cycles
    try:
        return int(import_module(f"harness.cli.{command}").main(arguments))
    except UsageError as error:
        return _fail(str(error), 2)
    except HarnessError as error:
        return _fail(str(error), 1)
    except KeyboardInterrupt:
        return _fail("Interrupted. Finished results are kept, and the next run goes on from them.", 128 + signal.SIGINT)
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        return _fail(
            f"{error}. Check the disk's space and the folder's permissions; HARNESS_CACHE_DIR moves the cache.", 1
        )


def _fail(message: str, status: int) -> int:
    print("error:", "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in message), file=sys.stderr)
    return status
