"""Ubuntu 22.04, which has the first version of Landlock."""

from harness.system import confinement

found = confinement.landlock.version()
confinement.landlock.version = lambda: min(found, 1)
