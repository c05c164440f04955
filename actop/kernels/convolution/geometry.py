"""Which elements of an image meet which of a filter."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from actop.launch.layout import Layout

IMAGE, CHANNEL, ROW, COLUMN = range(4)


class Box(NamedTuple):
    """A number for each axis of a batch of images: in Python, or as `Int`s in generated code."""

    image: Any
    channel: Any
    row: Any
    column: Any

    @property
    def pixels(self) -> Any:
        return self.image * self.row * self.column

    @property
    def image_size(self) -> Any:
        """The elements in one image, or in one output channel's filter."""
        return self.channel * self.row * self.column

    def dot(self, strides: Sequence[Any]) -> Any:
        first, *rest = (index * stride for index, stride in zip(self, strides, strict=True))
        return sum(rest, first)


class Slide(NamedTuple):
    """Along one axis, output `o` has tap `t` meet the image at o * stride + t * dilation - before.

    Outside the image it meets a zero.
    """

    size: int  # of the image
    taps: int
    outputs: int
    stride: int
    dilation: int
    before: int  # if negative, the start of the image is left out

    @property
    def span(self) -> int:
        """The length of the padded image that the outputs cover."""
        return (self.outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    @property
    def after(self) -> int:
        return self.span - self.before - self.size

    @property
    def is_padded(self) -> bool:
        return self.before > 0 or self.after > 0

    def part(self, outputs: range) -> tuple[range, "Slide"]:
        """Gives the part of the image that these outputs need, never empty, and their slide."""
        own = self._replace(outputs=len(outputs))
        start = outputs.start * self.stride - self.before
        first = min(max(start, 0), self.size - 1)
        needed = range(first, max(min(start + own.span, self.size), first + 1))
        return needed, own._replace(size=len(needed), before=first - start)

    def phases(self) -> Iterator["Phase"]:
        """Splits the image's gradient by the remainders of the stride that some tap reaches."""
        shared = math.gcd(self.stride, self.dilation)
        step, dilation = self.stride // shared, self.dilation // shared
        for first in range(min(step, self.taps)):
            ahead, start = divmod(first * self.dilation - self.before, self.stride)
            taps, places = range(first, self.taps, step), range(start, self.size, self.stride)
            before = (len(taps) - 1) * dilation + ahead
            if places:
                slide = Slide(self.outputs, len(taps), len(places), 1, dilation, before)
                yield Phase(places, taps, slide)


class Phase(NamedTuple):
    """A part of the image's gradient, along one axis."""

    places: range  # in the image
    taps: range  # the taps that reach those places
    slide: Slide  # over the outputs, with a stride of 1. It takes those taps in reverse.

    def bands(self, length: int) -> Iterator["Phase"]:
        """Cuts the phase into bands of `length` places, without the taps that meet only zeros."""
        size, taps, _, _, dilation, before = self.slide
        for start in range(0, len(self.places), length):
            places = self.places[start : start + length]
            first = min(max(-((start + len(places) - 1 - before) // dilation), 0), taps - 1)
            end = max(min((size - 1 + before - start) // dilation + 1, taps), first + 1)
            ahead = start + first * dilation
            slide = Slide(size, end - first, len(places), 1, dilation, before - ahead)
            yield Phase(places, self.taps[taps - end : taps - first], slide)

    @property
    def products(self) -> int:
        return len(self.places) * len(self.taps)


class Filters(NamedTuple):
    """A weight, as a kernel meets it. In each `Box`, the first axis is the output channel."""

    shape: Box  # within a group
    strides: Box
    group_stride: Any


class Geometry(NamedTuple):
    rows: Slide
    columns: Slide
    groups: int
    # For the image's gradient: the weight's channels swap roles in a group, and its taps reverse.
    is_transposed: bool = False

    @property
    def slides(self) -> tuple[Slide, Slide]:
        return self.rows, self.columns

    def result_shape(self, images: int, weight: Sequence[int]) -> Box:
        channels = weight[1] * self.groups if self.is_transposed else weight[0]
        return Box(images, channels, self.rows.outputs, self.columns.outputs)

    def filters(self, weight: Layout) -> Filters:
        (outputs, *rest), strides = weight.shape, weight.strides
        shape = outputs // self.groups, *rest
        order = (1, 0, 2, 3) if self.is_transposed else range(4)
        own = (Box._make(each[axis] for axis in order) for each in (shape, strides))
        return Filters(next(own), next(own), shape[0] * strides[0])


def unit_axis(layout: Layout) -> int | None:
    """Finds the axis along which memory is contiguous."""
    axes = zip(range(4), layout.shape, layout.strides, strict=True)
    return max((a for a, n, stride in axes if n > 1 and stride == layout.itemsize), default=None)


def is_channels_last(layout: Layout) -> bool:
    """Tells whether an image, or a batch, is channels-last. A single pixel counts as not."""
    (channels, *plane), (across, *strides) = layout.shape[-3:], layout.strides[-3:]
    steps = [abs(stride) for extent, stride in zip(plane, strides, strict=True) if extent > 1]
    if channels == 1:
        return bool(steps) and across == layout.itemsize
    return bool(steps) and 0 < abs(across) < min(steps)
