"""What only some machines have. Each name is a marker, which skips a test on the others."""

import os
import platform
import shutil
import sys

import numpy as np
import pytest
import torch

HAS_GPU = torch.cuda.is_available() and not torch.version.hip
_COMPILER = os.environ.get("CXX", {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++"))

NEEDS = {  # whether this machine has it, and what it is
    "gpu": (HAS_GPU, "an NVIDIA GPU"),
    "x86": (platform.machine() in ("x86_64", "AMD64"), "an x86-64 processor"),
    "proc": (sys.platform == "linux", "Linux's /proc"),
    "fork": (hasattr(os, "fork"), "fork"),
    "glibc": (platform.libc_ver()[0] == "glibc", "glibc's malloc or coroutines"),
    "posix": (os.name == "posix", "POSIX's users, permissions or sparse files"),
    "longdouble": (np.finfo(np.longdouble).nmant > 52, "a longdouble wider than float64"),
    "inductor": (bool(shutil.which(_COMPILER)), "a C++ compiler, for torch.compile on the CPU"),
}
INDUCTOR = pytest.param("inductor", marks=pytest.mark.inductor)


def require(name):
    """Skips the running test as this marker would, for a need that shows only as it runs."""
    is_met, what = NEEDS[name]
    if not is_met:
        pytest.skip(f"needs {what}")
