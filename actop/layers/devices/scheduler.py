"""Hands tiles to lanes as they become free.

When none is left, a lane repeats any tile that another entry is slow to finish. The first to have
the sums delivers them, and the other stops at its next term.
"""

import math
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from time import perf_counter

from actop.launch import interrupts
from actop.layers.devices.work import Lane, Tile

_PATIENCE = 2  # a tile is overdue after this many times what a lane took for its last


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
        self.errors: list[BaseException] = []

    def stop(self) -> None:
        with self._changed:
            self._is_stopped = True
            self._open.clear()
            self._changed.notify_all()

    def work(self, entry: int, lane: Lane) -> None:
        pace = math.inf
        while ticket := self._take(entry, pace):
            start, (box, terms) = perf_counter(), ticket.tile
            for place, term in enumerate(terms):
                if ticket not in self._open:
                    break
                lane.add(box, term, is_first=place == 0)
            pace = perf_counter() - start
            if self._claim(ticket):
                lane.finish(box)

    def work_in_thread(self, entry: int, lane: Lane) -> None:
        try:
            self.work(entry, lane)
        except BaseException as error:
            self.errors.append(error)
            self.stop()

    def _take(self, entry: int, pace: float) -> _Ticket | None:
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


def share(tiles: Iterator[Tile], entries: Sequence[Sequence[Lane]], *, caller_works: bool) -> None:
    """Returns or raises only when every lane has stopped. The caller may run the first lane."""
    board = _Board(tiles)
    lanes = [(entry, lane) for entry, own in enumerate(entries) for lane in own]
    ended = [threading.Event() for _ in lanes]  # an interrupted `join` would give its thread up
    threads: list[threading.Thread] = []

    def serve(place: int) -> None:
        board.work_in_thread(*lanes[place])
        ended[place].set()

    try:
        with interrupts.postponed():
            for place in range(caller_works, len(lanes)):
                thread = threading.Thread(target=serve, args=(place,), name="actop-lane")
                thread.start()
                threads.append(thread)
        if caller_works:
            board.work(*lanes[0])
        for event in ended[caller_works:]:
            event.wait()
    finally:
        with interrupts.postponed():
            board.stop()
            for thread in threads:
                thread.join()
    if board.errors:
        raise board.errors[0]
