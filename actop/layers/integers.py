"""Sums of integers are exact: they are made in float64, and refused if that could round them."""

from collections.abc import Sequence

from actop.arrays.library import Array, is_number
from actop.codegen.storage import ITEMSIZE
from actop.layers.algebra import Algebra
from actop.layers.epilogue import Epilogue, Shortcuts

DTYPE = "float64"
_EXACT_BELOW = 2**53


def are_all(algebra: Algebra, values: Sequence[Array]) -> bool:
    """Whether every array among these holds integers or booleans."""
    dtypes = (algebra.dtype(value) for value in values if not is_number(value))
    return all(dtype.startswith(("int", "uint", "bool")) for dtype in dtypes)


def checked(algebra: Algebra, a: Array, b: Array, epilogue: Epilogue, terms: int) -> Epilogue:
    """The epilogue for a call on integers, once no sum of so many terms can be rounded."""
    pairs = zip(epilogue.addends, epilogue.inputs, strict=False)
    addends = [value for name, value in pairs if name != "out" and not is_number(value)]
    for largest in (_largest_of_type, _largest):  # narrow types need no look at the values
        bound = terms * largest(algebra, a) * largest(algebra, b)
        bound += sum(largest(algebra, addend) for addend in addends)
        if bound < _EXACT_BELOW:
            break
    else:
        raise ValueError(
            f"{epilogue.title}: a sum of these integers could reach {bound:.3g}, and float64 is "
            "exact only below 2**53: convert an operand to a float type to accept rounding"
        )
    # Their plans are kept apart, since a repeated call that found one would skip this check.
    learnt = epilogue.shortcuts.by_library.setdefault("integers", ({}, {}))
    return epilogue._replace(shortcuts=Shortcuts(epilogue.shortcuts.parameters, *learnt))


def _largest_of_type(algebra: Algebra, array: Array) -> int:
    return 1 << 8 * ITEMSIZE[algebra.dtype(array)]


def _largest(algebra: Algebra, array: Array) -> int:
    if 0 in array.shape:
        return 0
    with algebra.beside(array):
        return max(abs(int(end)) for end in algebra.extremes(array))
