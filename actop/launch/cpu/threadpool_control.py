"""Puts actop under `threadpoolctl.threadpool_limits`, on every threading layer."""

import sys

from actop.launch.cpu.limits import limits

_REASON = "threadpoolctl"


def register() -> None:
    """Must run before a user's `with` block begins, so at import."""
    try:
        import threadpoolctl
    except ImportError:
        return
    if not hasattr(threadpoolctl, "register"):  # before version 3.2
        return

    class Controller(threadpoolctl.LibController):  # type: ignore[misc]
        # threadpoolctl finds pools by their shared library, and llvmlite's holds the kernels.
        filename_prefixes = ("libllvmlite", "llvmlite")
        user_api, internal_api = "openmp", "actop"

        def get_num_threads(self) -> int:
            own = ("actop.set_num_threads", "CPU affinity")
            return min(count for reason, count in limits.all().items() if reason not in own)

        def set_num_threads(self, num_threads: int) -> None:
            limits.choose(_REASON, max(1, num_threads))

        def get_version(self) -> str | None:
            return getattr(sys.modules["actop"], "__version__", None)

    threadpoolctl.register(Controller)
