import errno
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from actop.launch import cache
from tests.support import ROOT, script

CLOSURES = """
    import random, numpy as np, actop
    for factor in random.sample(range(2, 6), 4):
        assert (actop.activation(lambda x: x * factor)(np.ones(5000)) == factor).all()
"""
NO_COMPILING = """
    from actop.launch import llvm
    del llvm.compile_object
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ACTOP_CACHE_DIR", str(tmp_path))
    return tmp_path / "kernels"


def test_eight_processes_fill_it_at_once(folder):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(script, [CLOSURES] * 8))
    script(NO_COMPILING + CLOSURES)


@pytest.mark.guest
def test_damage_costs_only_a_recompile(folder):
    script(CLOSURES)
    files = sorted(folder.iterdir())
    contents = [file.read_bytes() for file in files]
    for index, (file, content) in enumerate(zip(files, contents, strict=True)):
        flipped = content[:-5] + bytes([content[-5] ^ 1]) + content[-4:]
        file.write_bytes(
            [content[: len(content) // 2], flipped, contents[index - 1], b""][index % 4]
        )
    script(CLOSURES)
    script(NO_COMPILING + CLOSURES)


def entries_after(folder, prelude="", **environment):
    script(f"{prelude}\nimport actop; assert actop.relu(2.0) == 2", **environment)
    return len(list(folder.iterdir()))


@pytest.mark.parametrize(
    "setting", [{"NUMBA_OPT": "0"}, {"NUMBA_SLP_VECTORIZE": "1"}, {"NUMBA_CPU_NAME": "generic"}]
)
def test_code_compiled_under_other_settings_is_not_used(folder, setting):
    count = entries_after(folder, **setting)
    assert entries_after(folder) == 2 * count
    assert entries_after(folder, NUMBA_NUM_THREADS="1") == 2 * count


def test_a_change_anywhere_in_the_package_compiles_again(folder, tmp_path):
    copy = shutil.copytree(ROOT / "actop", tmp_path / "copy/actop")
    prelude = f"import sys; sys.path.insert(0, {str(copy.parent)!r})"
    count = entries_after(folder)
    assert entries_after(folder, prelude) == count
    (copy / "new").mkdir()
    (copy / "new/generator.py").write_text("UNROLLING = 2")
    assert entries_after(folder, prelude) == 2 * count


def test_a_folder_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    assert not script(CLOSURES, ACTOP_CACHE_DIR=str(tmp_path / "file/cache")).stderr


def test_a_full_disk_leaves_nothing_behind(folder, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "replace", full)
    assert cache.fetch("name", lambda: b"code") == b"code"
    assert not list(folder.iterdir())


def open_to_everyone(folder):
    if sys.platform != "win32":
        assert folder.stat().st_mode & 0o777 == 0o700
        folder.chmod(0o777)
        return
    import win32security as security

    parse = security.ConvertStringSecurityDescriptorToSecurityDescriptor
    rights = parse("D:(A;;FA;;;WD)", security.SDDL_REVISION_1)  # all access, for the world
    security.SetFileSecurity(str(folder), security.DACL_SECURITY_INFORMATION, rights)


@pytest.mark.guest
def test_code_that_others_could_replace_is_not_loaded(folder):
    cache.store("name", b"code")
    assert cache.load("name") == b"code"
    open_to_everyone(folder)
    assert cache.load("name") is None
    assert "others can write" in cache.problem()


@pytest.mark.guest
def test_the_least_recently_used_entries_go_first(folder, monkeypatch):
    monkeypatch.setenv("ACTOP_CACHE_MAX_MB", "1")
    for age, name in enumerate("abc"):
        cache.store(name, bytes(300_000))
        os.utime(folder / f"actop-{name}", (age, age))
    (folder / "notes.txt").write_bytes(bytes(2**21))
    cache.load("a")
    cache.store("d", bytes(300_000))
    assert {file.name for file in folder.iterdir()} == {
        "actop-a",
        "actop-c",
        "actop-d",
        "notes.txt",
    }
