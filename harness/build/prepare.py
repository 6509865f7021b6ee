"""`python -m harness.build.prepare`: the one-time set-up, ahead of the first build and on several cores."""

import argparse
import re
import sys
from contextlib import ExitStack
from functools import partial

from harness.build import toolchain
from harness.build.flags import HostFlags
from harness.build.headers import SetUp
from harness.build.outcome import ToolMissing
from harness.build.tokens import Unsupported
from harness.errors import HarnessError, UsageError
from harness.system.paths import cache_dir


def prepare() -> tuple[float, float]:
    """Make what builds with the usual flags need. Returns the wall seconds and the compilers' CPU seconds."""
    toolchain.require(cuda=False)
    toolchain.cuda_home()
    # Read, not imported: importing torch would add a third to the wait.
    found = re.search(r"-std=c\+\+\d+", (toolchain.torch_root() / "utils" / "cpp_extension.py").read_text("utf-8"))
    plain = HostFlags(found[0] if found else "-std=c++20")
    with ExitStack() as held:
        set_up = SetUp(held)
        set_up.runner.in_parallel(
            partial(set_up.binder, plain),
            partial(set_up.precompiled, plain),
            partial(set_up.precompiled, HostFlags(plain.standard, "-O3")),
            partial(set_up.index, plain),
        )
        return set_up.runner.wall_s, set_up.runner.cpu_s


def main() -> int:
    argparse.ArgumentParser(prog="python -m harness.build.prepare", description=__doc__).parse_args()
    try:
        wall_s, cpu_s = prepare()
    except Unsupported as reason:
        print(f"Builds will take the slow, stock route, because {reason}.", file=sys.stderr)
        return 1
    except (HarnessError, ToolMissing, UsageError) as error:
        print(error, file=sys.stderr)
        return 1
    print(f"Ready in {wall_s:.1f} s ({cpu_s:.0f} CPU-seconds); the cache is {cache_dir()}.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
