"""`python -m tests.guests.arm FOLDER CORE ARGUMENTS...` runs an aarch64 Python under qemu."""

import os
import shlex
import sys
from pathlib import Path

from tests.guests import fetch

_NEON = "fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm asimddp"
CORES = {  # qemu's model, and the part number and features that Linux would list
    "neoverse-n1": ("neoverse-n1", 0xD0C, _NEON),
    "neoverse-v1": ("max,sve256=on,pauth=off", 0xD40, f"{_NEON} sve"),
}


def main(folder, core, *arguments):
    tools, prefix = Path(folder, "qemu").resolve(), Path(folder, "python").resolve()
    fetch.debian(tools, "qemu-user-static")
    fetch.conda(prefix, "linux-aarch64", "libstdcxx", "sysroot_linux-aarch64=2.34")
    fetch.wheels(prefix / f"lib/python{fetch.PYTHON}/site-packages", "aarch64-manylinux_2_28")

    # qemu shows the guest any file that is under this root. LLVM and torch would misread the
    # host's description of its processor, and torch would crash.
    root, (model, part, features) = prefix / "aarch64-conda-linux-gnu/sysroot", CORES[core]
    about = f"Features: {features}\nCPU implementer: 0x41\nCPU architecture: 8\nCPU part: {part:#x}"
    (root / "proc").mkdir(exist_ok=True)
    (root / "proc/cpuinfo").write_text(
        "".join(f"processor: {number}\n{about}\n\n" for number in range(os.cpu_count()))
    )

    # The guest takes this script for its executable, so the processes that it starts run too.
    python = prefix / "bin/emulated"
    qemu = tools / "usr/bin/qemu-aarch64-static", "-L", root, "-cpu", model, "-0", python
    command = shlex.join(map(str, [*qemu, prefix / "bin/python"]))
    python.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    python.chmod(0o755)
    os.execv(python, [python, *arguments])


if __name__ == "__main__":
    main(*sys.argv[1:])
