"""Which axes of a shaped call's arrays meet, for the containers that put labels on them."""

from collections.abc import Hashable

from actop.functor.views import Shape
from actop.ops.formula.base import Pairing
from actop.ops.formula.source import Method, Source


def pairing_of(source: Source, method: Method, shapes: tuple[Shape, ...]) -> Pairing:
    """The shapes are those of all the inputs, but those of any dy only tell if it is a scalar."""
    (name, wanted), dys = method, shapes[: -len(source.names)]
    sections = source.sections(shapes[len(dys) :])
    # An axis is (an array's place, axis), or (None, a section's place, axis from the end).
    joined: dict[Hashable, Hashable] = {}

    def root(axis: Hashable) -> Hashable:
        return axis if joined.setdefault(axis, axis) == axis else root(joined[axis])

    for number, section in enumerate(sections.each):
        for view in (*section.reads, *section.writes):
            spans = view.select(sections.shapes[view.place]).spans
            for axis, span in enumerate(spans, start=-len(spans)):
                meets = span.extent != 1 or section.shape[axis] == 1
                if span.source is not None and span.is_whole and meets:
                    joined[root((view.place, span.source))] = root((None, number, axis))
    numbers = {axis: list(joined).index(root(axis)) for axis in joined}
    arrays = [
        tuple(numbers.get((place, axis)) for axis in range(len(shape)))
        for place, shape in enumerate(sections.shapes)
    ]
    inputs, outputs = arrays[sections.inputs], arrays[sections.outputs]
    reduced = {
        numbers[None, number, axis]
        for number, section in enumerate(sections.each)
        for axis in range(-len(section.shape), 0)
        if section.is_total or (section.along and axis in section.along.axes)
        if (None, number, axis) in numbers
    }
    if name in ("hessian", "jacobian"):
        variables = (len(joined),)  # a number that no other axis has
        if len(wanted) == 1 and len(inputs[wanted[0]]) == 1:
            inputs[wanted[0]] = variables
        results = [variables * 2 if name == "hessian" else outputs[0] + variables]
    else:
        has_outputs = name != "backward"
        results = outputs * has_outputs + [inputs[place] for place in wanted]
    own = [axes if dy else () for axes, dy in zip(outputs, dys, strict=False)]
    return Pairing(own + inputs, results, reduced)
