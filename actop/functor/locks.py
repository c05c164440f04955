"""Locks that a forked child never finds held."""

import os
from typing import Any


def fork_safe(lock: Any) -> Any:
    """Makes a fork wait for a lock, so that no child sees the work under it half done."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )
    return lock
