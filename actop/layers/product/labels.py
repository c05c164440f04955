"""A product pairs elements by position, so it refuses labels that would pair them otherwise."""

from typing import Any

from actop.layers.checks import OPERANDS, shape_of
from actop.layers.epilogue import Epilogue


def check_labels(a: Any, b: Any, epilogue: Epilogue) -> None:
    """Raises if two axes that meet have the same labels, of pandas or xarray, in another order."""
    values, title = (a, b, *epilogue.inputs), epilogue.title
    if len([value for value in values if hasattr(value, "reindex")]) < 2:
        return
    labels = map(_labels, values)
    # What each array's axes are in the product, from the last axis backward.
    has_rows, has_columns = len(shape_of(a)) > 1, len(shape_of(b)) > 1
    of_b = ("column", "sum") if title == "matmul" and has_columns else ("sum", "column")
    of_result = ("column",) * has_columns + ("row",) * has_rows
    roles = ("sum", "row"), of_b, *[of_result] * len(epilogue.inputs)
    seen: dict[str, tuple[str, Any]] = {}
    for name, axes, own in zip((*OPERANDS[title], *epilogue.names), labels, roles, strict=True):
        for role, index in zip(own, reversed(axes), strict=False):
            if index is None:
                continue
            other, known = seen.setdefault(role, (name, index))
            if not index.equals(known) and set(index) == set(known):
                raise ValueError(
                    f"{title}: {other} and {name} have the same labels in different orders, and a "
                    "layer pairs elements by position: reindex one, or pass plain arrays"
                )


def _labels(value: Any) -> list[Any]:
    """An index or None for each axis. A plain array has no entries."""
    if hasattr(value, "indexes"):
        return [value.indexes.get(name) for name in value.dims]
    return list(value.axes) if hasattr(value, "reindex") else []
