"""The CPU kernel for a program with reductions: a row goes through all its passes while cached.

The lanes of a vector run along a long contiguous row. Otherwise they run across neighbouring rows,
and a value per row is a vector too.
"""

from actop.codegen.builder import Code
from actop.launch.cpu.rows.across import AcrossRows
from actop.launch.cpu.rows.along import AlongRows
from actop.launch.kernel import Kernel


def emit(code: Code, kernel: Kernel) -> None:
    assert kernel.scheme
    (AcrossRows if kernel.scheme.lanes_cross_rows else AlongRows)(
        code, kernel, kernel.scheme
    ).emit()
