"""Plans that run a whole product in actop's own CPU kernel, through the operators' short path."""

from typing import Any

from actop.arrays.library import CPU, Array, Result, View
from actop.arrays.planning import copy_step, keep_apart, whole_plan
from actop.codegen.storage import FLOATS
from actop.kernels import product_steps
from actop.kernels.product_steps import Sizes
from actop.launch.layout import Layout
from actop.launch.native.short_path import short_path
from actop.launch.plan import Plan
from actop.launch.planner import Buffer, Planner
from actop.layers.algebra import Algebra
from actop.layers.checks import Product, result_shape
from actop.layers.epilogue import epilogue_of
from actop.layers.shortcuts import remember


class _LeftToTheLibraryError(Exception):
    pass


def compute(product: Product, out: Any = None) -> Any:
    """None if the array's library should make this product."""
    algebra, shortcuts, a, b = product.algebra, product.epilogue.shortcuts, product.a, product.b
    arrays = a, b.T if product.title == "linear" else b, *product.epilogue.inputs
    given = [*arrays, *[out] * (out is not None)]
    if product.dtype not in FLOATS or algebra.device(a) != CPU or not algebra.is_plain(given):
        return None

    def planner(_: bytes | None, exact: bytes) -> Plan:
        if (plan := _plan(product, arrays, out)) is None:
            raise _LeftToTheLibraryError
        return remember(shortcuts.plans, exact, plan)

    try:
        return short_path.call(shortcuts, arrays, out, False, planner)
    except _LeftToTheLibraryError:
        return None


def multiply(algebra: Algebra, a: Array, b: Array, out: Any = None) -> Any:
    """`compute` for the bare sums of matrices, or batches of them, that have one dtype."""
    if algebra.device(a) != CPU or algebra.dtype(a) not in FLOATS or not algebra.is_plain((a, b)):
        return None
    bare = epilogue_of("matmul", None)
    if (z := short_path.call(bare.shortcuts, (a, b), out, False, None)) is not None:
        return z
    shape = result_shape("matmul", tuple(a.shape), tuple(b.shape), {})
    return compute(Product("matmul", algebra, a, b, bare, shape, algebra.dtype(a)), out)


def _plan(product: Product, arrays: tuple[Any, ...], out: Any) -> Plan | None:
    library, routine = product.algebra.library, product.epilogue.bound.routine
    precision, shape = routine.precision(product.dtype), product.shape
    if 0 in (*shape, product.a.shape[-1]) or routine.types.in_double:
        return None
    views = list(map(library.view, arrays))
    result = Result(shape, product.dtype, 0, follows_prototype=False)
    made = library.allocator(result, arrays[0]) if out is None else None
    target = View(0, made[0], None) if made else library.view(out)
    buffers = [Buffer(place, view.layout) for place, view in enumerate([*views, target])]
    if not product_steps.wins(_sizes(product, buffers), precision):
        return None

    backend: Any = library.backend(arrays)
    planner = Planner(backend, len(buffers))
    parameters = routine.program.parameters
    if not made:
        keep_apart(planner, buffers, views, target, parameters, summed=2)
    if buffers[0].layout.dtype != precision.name:
        buffers[0] = copy_step(planner, buffers[0], parameters, precision.name)
    program, sizes = routine.lowered(product.dtype), _sizes(product, buffers)
    planner.steps.append(product_steps.step(backend, program, precision, sizes, buffers))
    return whole_plan(library, planner, arrays, made and made[1], made and result)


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
