"""Compiled kernels and measurements on disk. Whatever goes wrong, the cost is a recompile.

One file per entry, named by a digest of all that its content depends on, opening with a checksum,
and put in place by an atomic rename.
"""

import contextlib
import hashlib
import os
import sys
import uuid
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import llvmlite
import numba
import numpy as np

from actop.launch.system import system

DEFAULT_LIMIT_MB = 256
_PREFIX = "actop-"
_PROBE_BYTES = 4096
_CHECKSUM_SIZE = hashlib.sha256().digest_size


def root() -> Path:
    chosen = os.environ.get("ACTOP_CACHE_DIR")
    try:
        if chosen:
            return Path(chosen).expanduser()
        import platformdirs

        return platformdirs.user_cache_path("actop", appauthor=False)
    except RuntimeError:
        where = chosen or "the cache folder"
        raise OSError(f"there is no home directory for {where}: set ACTOP_CACHE_DIR") from None


def _private_folder() -> Path:
    """Entries are machine code, so a folder that someone else can write to is refused."""
    folder = root() / "kernels"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not system.is_private(folder):
        raise PermissionError(f"others can write to {folder}")
    return folder


@contextlib.contextmanager
def _draft(content: bytes) -> Iterator[Path]:
    """Writes a file that is gone after the block, unless it has been renamed.

    In a folder that it cannot write to, Windows' `tempfile` tries two billion names.
    """
    path = _private_folder() / (_PREFIX + uuid.uuid4().hex)
    try:
        with open(path, "xb", opener=partial(os.open, mode=0o600)) as file:
            file.write(content)
        yield path
    finally:
        path.unlink(missing_ok=True)


def problem() -> str | None:
    """Gives the reason why nothing can be stored, or None if the cache works."""
    try:
        with _draft(bytes(_PROBE_BYTES)):  # a full disk still takes an empty file
            return None
    except OSError as error:
        return str(error)


def _toolchain() -> bytes:
    """Gives a digest of every module of the package, and of the versions that it compiles with."""
    versions = sys.version, np.__version__, numba.__version__, llvmlite.__version__
    hasher = hashlib.sha256(repr(versions).encode())
    for source in sorted(Path(__file__).parent.parent.rglob("*.py")):
        with contextlib.suppress(FileNotFoundError):  # an editor's lock file is a link to nothing
            hasher.update(source.read_bytes())
    return hasher.digest()


_TOOLCHAIN = _toolchain()  # at import: later, an upgrade may have replaced the files that now run


def digest(*parts: object) -> str:
    """Names something that this version of the code makes from `parts`."""
    return hashlib.sha256(_TOOLCHAIN + repr(parts).encode()).hexdigest()[:40]


def _checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def load(name: str) -> bytes | None:
    try:
        path = _private_folder() / (_PREFIX + name)
        stored = path.read_bytes()
    except OSError:
        return None
    checksum, content = stored[:_CHECKSUM_SIZE], stored[_CHECKSUM_SIZE:]
    if checksum != _checksum(name, content):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # marks it as recently used
    return content


def store(name: str, content: bytes) -> None:
    with contextlib.suppress(OSError), _draft(_checksum(name, content) + content) as draft:
        os.replace(draft, draft.with_name(_PREFIX + name))
        _trim(draft.parent)


def fetch(name: str, make: Callable[[], bytes]) -> bytes:
    content = load(name)
    if content is None:
        content = make()
        store(name, content)
    return content


def limit_bytes() -> float:
    try:
        return float(os.environ.get("ACTOP_CACHE_MAX_MB", DEFAULT_LIMIT_MB)) * 2**20
    except ValueError:
        return DEFAULT_LIMIT_MB * 2**20


def _trim(folder: Path) -> None:
    """Removes the entries used longest ago until the rest fit."""
    entries = []
    for entry in os.scandir(folder):
        with contextlib.suppress(OSError):  # another process may be trimming too
            if entry.name.startswith(_PREFIX):
                entries.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
    excess = sum(size for _, size, _ in entries) - limit_bytes()
    for _, size, path in sorted(entries):
        if excess <= 0:
            break
        Path(path).unlink(missing_ok=True)
        excess -= size
