"""Keeps a server's CSV and leaderboard up to date. That reads every record, so a process of its own does it."""

import asyncio
import os
import sys
import time
from pathlib import Path

from harness.engine import own_caches
from harness.errors import HarnessError
from harness.results.store import Store
from harness.service.tasks import Judging
from harness.system.paths import PACKAGE
from harness.system.processes import die_with_parent, python_command

_LEAST_PAUSE_S, _PAUSE_PER_WORK = 5.0, 20


class Upkeep:
    def __init__(self, judging: Judging) -> None:
        self._judging = judging
        # A server that was killed may have left records that the files lack.
        self._published = -1 if (judging.store.folder / "records").exists() else 0

    async def repeat(self) -> None:
        """Takes at most a twentieth of one core."""
        spent_s = 0.0
        while True:
            await asyncio.sleep(max(_LEAST_PAUSE_S, _PAUSE_PER_WORK * spent_s))
            started = time.monotonic()
            await self.once()
            spent_s = time.monotonic() - started

    async def once(self) -> None:
        if (stored := self._judging.stored) == self._published:
            return
        code = f"sys.path.insert(0, sys.argv[1]); from {__name__} import main; main(sys.argv[2])"
        command = [*python_command(code), str(PACKAGE.parent), str(self._judging.store.folder)]
        process = await asyncio.create_subprocess_exec(*command, start_new_session=True)
        try:
            if await process.wait() == 0:
                self._published = stored
        finally:
            if process.returncode is None:
                process.kill()
                await process.wait()


def main(folder: str) -> None:
    from harness.report.publish import publish_store

    die_with_parent()
    os.nice(5)
    own_caches.sweep()  # which otherwise happens only as a run starts
    try:
        publish_store(Store(Path(folder)))
    except (HarnessError, OSError) as error:
        sys.exit(f"error: {error}")
