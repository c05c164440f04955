"""Postpones Ctrl-C past code that would not survive it."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from actop.launch.system import system


@contextmanager
def postponed() -> Iterator[None]:
    """Runs Python's signal handlers, which may raise, only after the block.

    An exception at an arbitrary line leaves llvmlite's lock held, or a module half imported.
    Blocking the signals would not do: any other thread could receive them for the main one.
    """
    handlers: dict[int, Callable[..., Any]] = {}
    received: dict[int, Any] = {}
    is_over = False

    def note(number: int, frame: Any) -> None:
        if is_over:  # another handler raised before this one was put back
            handlers[number](number, frame)
        else:
            received[number] = frame

    try:
        if threading.current_thread() is threading.main_thread():  # no other runs handlers
            for number in map(int, signal.valid_signals()):
                if callable(handler := signal.getsignal(number)):
                    handlers[number] = handler
                    system.replace_handler(number, note)
        yield
    finally:
        try:
            for number, handler in handlers.items():
                system.replace_handler(number, handler)
        finally:
            is_over = True  # any sooner, and a signal would stop its own handler being put back
        for number, frame in received.items():
            handlers[number](number, frame)
