"""Linux 6.8 in a default Docker container: Landlock has no scopes, and there are no namespaces."""

from harness.system import confinement

found = confinement.landlock.version()
confinement.landlock.version = lambda: min(found, 4)
confinement.view.unshare = None
