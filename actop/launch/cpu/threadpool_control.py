"""Puts actop under `threadpoolctl.threadpool_limits`, on every threading layer."""

import sys
import threading

from actop.launch.cpu.limits import limits

_REASON = "threadpoolctl"


def _is_main() -> bool:
    return threading.current_thread() is threading.main_thread()


def _get() -> int:
    """Gives the limit for `_set` to restore, without those that must not outlast their cause."""
    ignored = ["actop.set_num_threads", "torch.set_num_threads", "CPU affinity"]
    ignored += [] if _is_main() else [_REASON]
    counts = [count for reason, count in limits.all().items() if reason not in ignored]
    return min(*counts, limits.this_thread.limit)


def _set(threads: int) -> None:
    """The main thread limits the process, and another only itself, as it would under OpenMP.

    Blocks in several threads end in any order, so they cannot save and restore one shared number.
    """
    if _is_main():
        limits.choose(_REASON, threads)
    else:
        limits.choose_for_this_thread(threads)


def register() -> None:
    """Registers actop with threadpoolctl. This runs at import, before any user's `with` block."""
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
            return _get()

        def set_num_threads(self, num_threads: int) -> None:
            _set(max(1, num_threads))

        def get_version(self) -> str | None:
            return getattr(sys.modules["actop"], "__version__", None)

    threadpoolctl.register(Controller)
