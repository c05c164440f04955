"""Plans that run a whole product in actop's own CPU kernel, through the operators' short path."""

from functools import partial
from typing import Any

from actop.arrays.library import CPU, Array, Result
from actop.arrays.planning import copy_step
from actop.codegen.storage import FLOATS
from actop.kernels.product import cpu_steps
from actop.kernels.product.cpu_steps import Sizes
from actop.launch.layout import Layout
from actop.launch.native.short_path import short_path
from actop.launch.plan import Plan
from actop.launch.planner import Buffer
from actop.layers.algebra import Algebra
from actop.layers.epilogue import epilogue_of
from actop.layers.planning import Draft, run_planned
from actop.layers.product.checks import Product, result_shape

_bare = partial(epilogue_of, "sums", None)  # whose plans are apart from those of a user's matmul


class _LeftToTheLibraryError(Exception):
    pass


def fused(product: Product, out: Any = None) -> Any:
    """The sums and the epilogue in one kernel. None if the array's library should multiply."""
    algebra, shortcuts, a, b = product.algebra, product.epilogue.shortcuts, product.a, product.b
    arrays = a, b.T if product.title == "linear" else b, *product.epilogue.inputs
    given = [*arrays, *[out] * (out is not None)]
    if product.dtype not in FLOATS or algebra.device(a) != CPU or not algebra.is_plain(given):
        return None
    planner = partial(_plan, product, arrays)
    try:
        return run_planned(product.title, algebra.library, shortcuts, arrays, out, planner)
    except _LeftToTheLibraryError:
        return None


def repeat(algebra: Algebra, a: Array, b: Array, dtype: str, out: Any) -> Any:
    """`multiply` without its checks, if it has had such operands before, and else None."""
    shortcuts = _bare().shortcuts
    is_due = shortcuts.plans and algebra.dtype(a) == dtype == algebra.dtype(b)
    if not is_due or algebra.has_mode() or type(a) not in algebra.plain_types:
        return None
    return short_path.call(shortcuts, (a, b), out, False, None)


def multiply(algebra: Algebra, a: Array, b: Array, out: Any = None) -> Any:
    """`fused` for the bare sums of matrices, or batches of them, that have one dtype."""
    if algebra.device(a) != CPU or algebra.dtype(a) not in FLOATS or not algebra.is_plain((a, b)):
        return None
    shape = result_shape("matmul", tuple(a.shape), tuple(b.shape), {})
    return fused(Product("matmul", algebra, a, b, _bare(), shape, algebra.dtype(a)), out)


def _plan(product: Product, arrays: tuple[Any, ...], out: Any) -> tuple[Plan, bool]:
    routine = product.epilogue.bound.routine
    precision, parameters = routine.precision(product.dtype), routine.program.parameters
    if 0 in (*product.shape, product.a.shape[-1]) or routine.types.in_double:
        raise _LeftToTheLibraryError
    result = Result(product.shape, product.dtype, 0, follows_prototype=False)
    draft = Draft(product.algebra.library, arrays, out, result)
    planner, buffers = draft.planner, draft.buffers
    if not cpu_steps.wins(_sizes(product, buffers), precision):
        raise _LeftToTheLibraryError
    draft.keep_apart(parameters, summed=2)
    if buffers[0].layout.dtype != precision.name:
        buffers[0] = copy_step(planner, buffers[0], parameters, precision.name)
    program, sizes = routine.lowered(product.dtype), _sizes(product, buffers)
    cpu_steps.add(planner, program, precision, sizes, buffers)
    return draft.plan(), False


def _sizes(product: Product, buffers: list[Buffer]) -> Sizes:
    a, b, *others = (buffer.layout for buffer in buffers)
    if product.title == "linear":
        b = Layout(b.dtype, b.shape[::-1], b.strides[::-1])
    others = [
        Layout(
            each.dtype,
            (1,) * (len(product.shape) - len(each.shape)) + each.shape,
            each.strides_over(len(product.shape)),
        )
        for each in others
    ]
    if len(b.shape) == 1:
        b, *others = (_with_axis(each, 0) for each in (b, *others))
    if len(a.shape) == 1:
        a, *others = (_with_axis(each, 1) for each in (a, *others))
    return Sizes.of(a, b, others)


def _with_axis(layout: Layout, after: int) -> Layout:
    """The row or column that a vector lacks, with so many axes after it."""
    (dtype, shape, strides), at = layout, len(layout.shape) - after
    return Layout(dtype, (*shape[:at], 1, *shape[at:]), (*strides[:at], 0, *strides[at:]))
