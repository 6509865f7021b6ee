"""Warnings about the machine, each logged once in a process."""

import logging
from functools import cache


@cache
def say_once(message: str) -> None:
    logging.getLogger("harness").warning(message)
