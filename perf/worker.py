"""One library in a process of its own, timing a cell whenever it is its turn."""

import contextlib
import multiprocessing

from actop.bench.sweep import settle
from actop.bench.timing import seconds_per_call


def _prepare(peer, idioms, cell):
    """The quickest of the peer's idioms, each checked; None if it has none."""
    arrays = cell.arrays()
    calls, read = idioms(cell, arrays)
    if calls:
        check = cell.checker(arrays)
        for call in calls:
            check(peer, read(call()))
    if len(calls) > 1:
        return min(calls, key=lambda call: min(seconds_per_call(call, 0.003) for _ in range(2)))
    return calls[0] if calls else None


def _serve(peer, idioms, connection):
    cell = call = None
    while request := connection.recv():
        if request[0] != cell:
            cell, call = request[0], _prepare(peer, idioms, request[0])
        seconds = call and seconds_per_call(call, request[1])
        settle()
        connection.send(seconds)


class Worker:
    def __init__(self, peer, idioms):
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(peer, idioms, theirs), daemon=True)
        self._process.start()
        theirs.close()

    def time(self, cell, duration):
        """Seconds per call, or None if the library cannot do it."""
        self._connection.send((cell, duration))
        return self._connection.recv()

    def close(self):
        if self._process.is_alive():
            self._connection.send(None)
        self._process.join()


@contextlib.contextmanager
def started(run, peers):
    """A `Worker` for each of {peer: its idioms}, or only actop's if the run leaves peers out."""
    with contextlib.ExitStack() as stack:
        yield {
            peer: stack.enter_context(contextlib.closing(Worker(peer, idioms)))
            for peer, idioms in peers.items()
            if run.peers or peer == "actop"
        }
