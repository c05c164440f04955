"""Writes a benchmark's results."""

import dataclasses
import json
import os
from collections.abc import Sequence
from pathlib import Path

from actop.bench.convolutions import Rerun
from actop.bench.embedding import Bandwidth
from actop.bench.products import Rate
from actop.bench.sweep import Timing

Row = Timing | Rate | Rerun | Bandwidth
JSON_FORMAT = 1


def write(path: Path, content: bytes) -> None:
    """Writes a file through a draft, so that a full disk leaves the old file as it was."""
    target = path.resolve()
    draft = target.with_name(f".actop-{os.getpid()}")
    try:
        if path.exists() and not target.is_file():  # a pipe or a device cannot be replaced
            path.write_bytes(content)
        else:
            draft.write_bytes(content)
            draft.replace(target)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from None


def write_json(rows: Sequence[Row], machine: dict[str, str], path: Path) -> None:
    results = [dataclasses.asdict(row) for row in rows]
    document = {"format_version": JSON_FORMAT, "machine": machine, "results": results}
    write(path, (json.dumps(document, indent=1) + "\n").encode())
