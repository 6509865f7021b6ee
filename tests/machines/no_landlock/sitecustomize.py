"""A kernel without Landlock."""

from harness.system import confinement

confinement.landlock.version = lambda: 0
