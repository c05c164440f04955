"""A progress bar that does not disturb what is being timed."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from rich.console import Console
from rich.progress import track

T = TypeVar("T")


def progress(steps: Sequence[T], title: str) -> Iterable[T]:
    # No refresh thread: it would compete with the kernels.
    console = Console(stderr=True)
    hidden = not console.is_terminal
    return track(steps, title, auto_refresh=False, console=console, transient=True, disable=hidden)
