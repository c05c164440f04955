"""Hands tiles to entries as they become free. Each entry has a thread, and a slot or two.

When none is left, an entry repeats any tile that another is slow to finish. The first to have the
sums delivers them, and the other stops at its next term.
"""

import math
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from time import perf_counter

from actop.launch import interrupts
from actop.ops.devices.work import Slot, Tile

_PATIENCE = 2  # a tile is overdue after this many times what an entry took for its last


@dataclass(eq=False)
class _Ticket:
    tile: Tile
    entries: set[int]  # those that have started on it
    started: float


class _Board:
    def __init__(self, tiles: Iterator[Tile]) -> None:
        self._tiles, self._changed = tiles, threading.Condition()
        self._open: set[_Ticket] = set()
        self._is_stopped = False

    def stop(self) -> None:
        with self._changed:
            self._is_stopped = True
            self._open.clear()
            self._changed.notify_all()

    def work(self, entry: int, slots: Sequence[Slot]) -> None:
        """Runs an entry's tiles. With a second slot, it starts one before it waits for the last."""
        free, pace = list(slots), math.inf
        busy: deque[tuple[Slot, _Ticket, float]] = deque()
        while True:
            if free and (ticket := self._take(entry, math.inf if busy else pace)):
                busy.append((slot := free.pop(), ticket, perf_counter()))
                for place, term in enumerate(ticket.tile.terms):
                    if ticket not in self._open:
                        break
                    slot.add(ticket.tile.box, term, is_first=place == 0)
            elif busy:
                slot, ticket, start = busy.popleft()
                slot.wait()
                pace = perf_counter() - start
                if self._claim(ticket):
                    slot.finish(ticket.tile.box)
                free.append(slot)
            else:
                return

    def _take(self, entry: int, pace: float) -> _Ticket | None:
        """A new tile, or else one that is overdue at this pace."""
        with self._changed:
            if not self._is_stopped and (tile := next(self._tiles, None)):
                self._open.add(ticket := _Ticket(tile, {entry}, perf_counter()))
                return ticket
            while pace < math.inf and (others := [t for t in self._open if entry not in t.entries]):
                ticket = min(others, key=lambda each: each.started)
                if (left := ticket.started + _PATIENCE * pace - perf_counter()) <= 0:
                    ticket.entries.add(entry)
                    ticket.started = perf_counter()
                    return ticket
                self._changed.wait(left)
            return None

    def _claim(self, ticket: _Ticket) -> bool:
        with self._changed:
            is_first = ticket in self._open
            self._open.discard(ticket)
            self._changed.notify_all()
            return is_first


def share(tiles: Iterator[Tile], entries: Sequence[Sequence[Slot]]) -> None:
    """Returns or raises only when every entry has stopped.

    The first runs on the caller's thread, which has the pools and the limits that the user set up.
    """
    board, errors = _Board(tiles), list[BaseException]()
    ended = [threading.Event() for _ in entries[1:]]  # an interrupted `join` gives its thread up
    threads: list[threading.Thread] = []

    def serve(entry: int) -> None:
        try:
            board.work(entry, entries[entry])
        except BaseException as error:
            errors.append(error)
            board.stop()
        ended[entry - 1].set()

    try:
        for entry in range(1, len(entries)):
            with interrupts.postponed():
                thread = threading.Thread(target=serve, args=(entry,), name="actop-entry")
                thread.start()
                threads.append(thread)
        board.work(0, entries[0])
        for event in ended:
            event.wait()
    finally:
        with interrupts.postponed():
            board.stop()
            for thread in threads:
                thread.join()
    if errors:
        raise errors[0]
