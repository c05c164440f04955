"""What differs between operating systems. Each has a module here, and `system` is this one."""

import sys

from actop.launch.system.linux import Linux
from actop.launch.system.macos import MacOs
from actop.launch.system.posix import System
from actop.launch.system.windows import Windows

system = {"linux": Linux, "darwin": MacOs, "win32": Windows}.get(sys.platform, System)()
