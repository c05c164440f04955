"""python -m perf [BENCHMARK]... measures, and python -m perf compare OLD NEW compares."""

import signal
import sys

from perf.runner.commands import compare, run

if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a time limit ends it as Ctrl-C does
    if sys.argv[1:2] == ["compare"]:
        compare(sys.argv[2:], prog_name="python -m perf compare")
    else:
        run()
