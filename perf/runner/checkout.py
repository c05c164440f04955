"""An `actop` package to measure, and the process that runs this checkout's benchmarks on it."""

import io
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from contextlib import suppress
from datetime import date
from pathlib import Path

import click

from perf.runner.catalogue import ROOT
from perf.runner.records import Entry, Figure

_STOP = signal.SIGTERM if sys.platform == "win32" else signal.SIGINT  # Windows sends no SIGINT


class CannotRun(click.ClickException):
    exit_code = 3


def _git(folder, *arguments):
    """Git's output, or nothing if it fails or this folder is not the root of a repository."""
    if not (folder / ".git").exists() or not shutil.which("git"):
        return b""
    done = subprocess.run(["git", "-C", folder, *arguments], capture_output=True)
    return b"" if done.returncode else done.stdout


def _commit(folder, revision):
    found = _git(folder, "rev-parse", "--short", "--verify", f"{revision}^{{commit}}")
    return found.decode().strip() or None


class Checkout:
    """A copy of the package in a directory or a commit, which later edits do not reach."""

    def __init__(self, source):
        self._process, self._is_measuring = None, False
        self._temporary = tempfile.TemporaryDirectory(prefix="actop-perf-")
        self._folder, path = Path(self._temporary.name).resolve(), Path(source)
        if (path / "actop/__init__.py").exists():
            shutil.copytree(path / "actop", self._folder / "actop")
            self.commit = _commit(path, "HEAD")
            if self.commit and _git(path, "status", "--porcelain", "actop"):
                self.commit += "-dirty"
        elif archive := _git(ROOT, "archive", "--format=zip", "--", str(source), "actop"):
            zipfile.ZipFile(io.BytesIO(archive)).extractall(self._folder)
            self.commit = _commit(ROOT, source)
        else:
            self._temporary.cleanup()
            raise click.UsageError(f"{source} is neither a directory nor a commit with actop in it")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        self._temporary.cleanup()

    def start(self):
        """Starts the process unless it is running, and sets `machine` and `has_gpu`."""
        if self._process:
            return
        paths = filter(None, [str(self._folder), str(ROOT), os.environ.get("PYTHONPATH")])
        # Its working directory comes first on the path, for the processes that it starts too.
        self._process = subprocess.Popen(
            [sys.executable, "-m", "perf.runner.child"],
            cwd=self._folder,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        found = self._answer()
        if found.get("package") != str(self._folder / "actop"):
            self.stop()
            reason = found.get("error") or f"Python found {found['package']} instead"
            raise CannotRun(f"actop could not be imported: {reason}")
        self.machine, self.has_gpu = found["machine"], found["has_gpu"]

    def stop(self):
        """Ends the process. An interrupt lets a benchmark end the processes that it started."""
        process, self._process = self._process, None
        if process:
            with process:
                if self._is_measuring:
                    process.send_signal(_STOP)
                with suppress(subprocess.TimeoutExpired):
                    process.communicate(timeout=20)
                process.kill()

    def _answer(self):
        if line := self._process.stdout.readline():
            return json.loads(line)
        return {"error": f"its process ended with status {self._process.wait()}"}

    def measure(self, key, *, quick=False, peers=True, report=lambda entry, name: None):
        """Runs one benchmark, and calls `report` at each figure with the entry so far."""
        self.start()
        (name, device), begun = key.split(":"), time.perf_counter()
        entry = Entry(self.commit, str(date.today()), quick, None, "interrupted", self.machine)
        request = name, {"device": device, "quick": quick, "peers": peers}
        self._is_measuring = True
        print(json.dumps(request), file=self._process.stdin, flush=True)
        while "figure" in (answer := self._answer()):
            entry.figures[answer["name"]] = Figure(**answer["figure"])
            report(entry, answer["name"])
        self._is_measuring = False
        entry.error, entry.seconds = answer["error"], round(time.perf_counter() - begun, 1)
        if entry.error:  # which may have left the process in any state
            self.stop()
        return entry
