"""`python -m tests.guests.windows FOLDER ARGUMENTS...` runs a Windows Python under Wine."""

import os
import shutil
import sys
from pathlib import Path

from tests.guests import fetch

_LEFT_OUT = "mscoree,mshtml,winemenubuilder.exe,winedbg.exe"  # .NET, a browser, menus, a debugger
# Wine's own lack functions that NumPy calls, and corrupt the heap when torch throws an exception.
_MICROSOFTS = "ucrtbase,vcruntime140,vcruntime140_1,msvcp140,vcomp140"
SETTINGS = {
    "WINEDEBUG": "-all",
    "WINEDLLOVERRIDES": f"{_LEFT_OUT}=;{_MICROSOFTS}=native,builtin",
    "KMP_AFFINITY": "disabled",  # or torch's OpenMP asks about NUMA, which Wine does not answer
}


def main(folder, *arguments):
    tools, prefix, home = (Path(folder, name).resolve() for name in ("wine", "python", "home"))
    fetch.debian(tools, "wine64", "libwine", "libz-mingw-w64", "libunwind8")
    fetch.conda(prefix, "win-64")
    fetch.wheels(prefix / "Lib/site-packages", "x86_64-pc-windows-msvc")

    # In place of what Debian's scripts would do, with the paths of an installed Wine.
    (system := home / "drive_c/windows/system32").mkdir(parents=True, exist_ok=True)
    shutil.copy(tools / "usr/x86_64-w64-mingw32/lib/zlib1.dll", system)
    (tools / "usr/lib/wine/wineserver").unlink(missing_ok=True)
    paths = {
        "WINEPREFIX": home,
        "WINESERVER": tools / "usr/lib/wine/wineserver64",
        "LD_LIBRARY_PATH": tools / "usr/lib/x86_64-linux-gnu",
    }
    wine = tools / "usr/lib/wine/wine64"
    os.execve(wine, [wine, prefix / "python.exe", *arguments], os.environ | SETTINGS | paths)


if __name__ == "__main__":
    main(*sys.argv[1:])
