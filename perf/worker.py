"""One library in a process of its own, timing a cell whenever it is its turn."""

import contextlib
import functools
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


def _serve(peer, connection):
    prepared = call = None
    while request := connection.recv():
        idioms, cell, duration = request
        if cell != prepared:
            prepared, call = cell, _prepare(peer, idioms, cell)
        seconds = call and seconds_per_call(call, duration)
        settle()
        connection.send(seconds)


class Worker:
    def __init__(self, peer):
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(peer, theirs), daemon=True)
        self._process.start()
        theirs.close()

    def time(self, idioms, cell, duration):
        """Seconds per call, or None if the library cannot do it."""
        self._connection.send((idioms, cell, duration))
        return self._connection.recv()

    def close(self):
        if self._process.is_alive():
            self._connection.send(None)
        self._process.join()


_shared = functools.cache(Worker)  # among quick runs, whose time would go to starting workers


@contextlib.contextmanager
def started(run, peers):
    """From {peer: its idioms}, {peer: a function of a cell and a duration, which times it}.

    Only actop is there if the run leaves the peers out.
    """
    with contextlib.ExitStack() as stack:
        start = run.size(
            lambda peer: stack.enter_context(contextlib.closing(Worker(peer))), _shared
        )
        yield {
            peer: functools.partial(start(peer).time, idioms)
            for peer, idioms in peers.items()
            if run.peers or peer == "actop"
        }
