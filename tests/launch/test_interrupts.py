"""Ctrl-C at any point of a first call reaches the caller and leaves the process usable."""

import faulthandler
import itertools
import signal
import sys

import pytest

from actop.launch import interrupts
from tests.support import script

# A profile hook sends the signal at the nth function call or return, so that no point depends on
# timing. The next call comes from another thread, which a lock left held would stop.
INTERRUPTED = """
    import itertools, signal, sys, threading, warnings
    import numpy as np
    import actop
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    x = np.ones(300, np.float32)

    def is_interrupted_at(event, call):
        events, sent = itertools.count(), []
        def hook(frame, kind, function):
            if kind == "c_call" and function.__name__ == "__exit__":
                return  # Python runs no signal handler between a with block and its C exit
            if next(events) == event:
                sent.append(True)
                signal.raise_signal(signal.SIGINT)
        try:
            sys.setprofile(hook)
            call()
        except KeyboardInterrupt:
            return True
        finally:
            sys.setprofile(None)
        return bool(sent) and None

    def in_thread(call):
        results = []
        thread = threading.Thread(target=lambda: results.append(call()), daemon=True)
        thread.start()
        thread.join(60)
        return results[0]

    outcomes = []
    for offset in range(2, 62):
        operator = actop.activation(lambda x: x + offset)
        if {interrupting}:
            outcomes.append(is_interrupted_at(int((offset - 2) ** {spread}), lambda: operator(x)))
        assert (in_thread(lambda: operator(x)) == 1 + offset).all()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    print(outcomes.count(True), outcomes.count(False))
"""


@pytest.mark.parametrize(("cache", "spread"), [("cold", 2.75), ("warm", 2.35)])
def test_at_any_point_of_a_first_call(cache, spread, tmp_path):
    if cache == "warm":
        script(INTERRUPTED.format(interrupting=False, spread=0), ACTOP_CACHE_DIR=str(tmp_path))
    done = script(
        INTERRUPTED.format(interrupting=True, spread=spread), ACTOP_CACHE_DIR=str(tmp_path)
    )
    interrupted, too_late = map(int, done.stdout.split())
    assert interrupted > 30
    assert too_late > 0  # the points reach the end of the call


@pytest.mark.usefixtures("interruptible")
@pytest.mark.guest
def test_a_postponed_signal_arrives_after_the_block():
    steps = []
    with pytest.raises(KeyboardInterrupt), interrupts.postponed(), interrupts.postponed():
        signal.raise_signal(signal.SIGINT)
        steps.append("finished")
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert steps == ["finished"]


@pytest.mark.posix
@pytest.mark.guest
def test_a_handler_in_c_is_kept(interruptible, tmp_path):
    with open(tmp_path / "dump", "w") as dump:
        faulthandler.register(signal.SIGINT, dump)
        try:
            with interrupts.postponed():
                pass
            signal.raise_signal(signal.SIGINT)
        finally:
            faulthandler.unregister(signal.SIGINT)
    assert "test_a_handler_in_c_is_kept" in (tmp_path / "dump").read_text()


def test_the_handler_is_put_back_wherever_the_signal_falls(interruptible):
    def is_interrupted_at(event):
        events = itertools.count()
        try:
            sys.setprofile(lambda *_: next(events) == event and signal.raise_signal(signal.SIGINT))
            with interrupts.postponed():
                pass
            sys.setprofile(None)
        except KeyboardInterrupt:
            sys.setprofile(None)
            return True
        return False

    event = 0
    while is_interrupted_at(event):
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler, event
        event += 1
    assert event > 100
