"""Fetches an emulator and another platform's Python into a folder, and installs nothing else."""

import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PYTHON = "3.11"  # some stored pickles hold its bytecode


def _run(*command, **options):
    if not shutil.which(command[0]):
        sys.exit(f"this needs {command[0]}: see CONTRIBUTING.md")
    subprocess.run(command, check=True, **options)


def debian(folder, *packages):
    """Unpacks packages. To install them would need root, and register them with the kernel."""
    if not folder.exists():
        (draft := folder.with_suffix(".draft")).mkdir(parents=True, exist_ok=True)
        _run("apt-get", "download", "-qq", *packages, cwd=draft)
        for archive in draft.glob("*.deb"):
            _run("dpkg", "-x", archive, draft)
            archive.unlink()
        draft.rename(folder)


def conda(folder, platform, *packages):
    if not (folder / "conda-meta").exists():
        source = "--platform", platform, "--override-channels", "--channel", "conda-forge"
        _run("micromamba", "create", "-qy", "-p", folder, *source, f"python={PYTHON}", *packages)


def wheels(site, platform):
    """pip would choose each package's dependencies for this platform, not for that one."""
    wanted = "--requirements", "pyproject.toml", "--group", "subset", "--only-binary", ":all:"
    guest = "--python-platform", platform, "--python-version", PYTHON, "--target", site
    _run("uv", "pip", "install", "-q", *wanted, *guest, cwd=ROOT)
