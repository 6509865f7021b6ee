"""A judge's hold on its card: the device, the two locks and the staging buffer."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property

from harness.engine.device import refusals
from harness.engine.device.base import Device
from harness.engine.device.driver import DriverError
from harness.engine.device.opening import open_device
from harness.engine.protocol.shared_buffer import SharedBuffer
from harness.engine.protocol.staging import Staging, staging_bytes
from harness.errors import HarnessError
from harness.system.cards import Card
from harness.system.cores import Cores
from harness.system.lock import Lock


class CardAccess:
    def __init__(self, card: Card, server: socket.socket, cores: Cores) -> None:
        self.card, self.is_gpu, self.cores = card, card.device == "cuda", cores
        self.server = server  # the fork server, which starts workers on this card
        self.lock = Lock(card, "time")  # shared for checking, exclusive for timing
        self.slots = Lock(card, "memory").slots()
        self._share = 1.0

    @cached_property
    def device(self) -> Device:
        try:
            with self.lock.long_step():
                return open_device(self.card.device)
        except RuntimeError as error:
            raise HarnessError(refusals.refusal("the judge", str(error))) from error

    @cached_property
    def staging(self) -> Staging:
        self.device.synchronize()
        if self.is_gpu:
            with suppress(DriverError):
                return Staging(SharedBuffer.on_card(staging_bytes(self.card.memory_bytes)))
        return Staging(SharedBuffer.on_host(staging_bytes(), mapped=self.is_gpu))

    @property
    def has_ipc(self) -> bool:
        return bool(self.staging.buffer.address.handle)

    def limit_memory(self, share: float) -> None:
        self._share = share
        self.device.limit_memory(share)

    @contextmanager
    def more_memory(self, share: float) -> Iterator[None]:
        """For a timing, while no other evaluation allocates."""
        self.device.limit_memory(self._share + share)
        try:
            yield
        finally:
            self.device.limit_memory(self._share)

    def stage_through_host(self) -> None:
        """For a machine on which a worker cannot open the judge's device memory."""
        self.staging = Staging(SharedBuffer.on_host(staging_bytes(), mapped=True))
