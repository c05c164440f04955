"""A call with its parameters settled, as the handlers of containers see it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from actop.arrays.method import Method


class Request(NamedTuple):
    method: Method
    parameters: tuple[float, ...]
    # The same public call, on other arrays. It pickles, so it can travel to a worker.
    again: Callable[..., Any]

    def on(self, *arrays: Any, **keywords: Any) -> tuple[Any, ...]:
        """The results for these arrays, always as a tuple."""
        results = self.again(*arrays, **keywords)
        return results if isinstance(results, tuple) else (results,)

    def unrounded(self, outputs: tuple[int, ...]) -> "Request":
        """The same call with these results in float64, as parts of a sum that is rounded later."""
        method = self.method.with_types(unrounded=outputs)
        return Request(method, self.parameters, partial(self.again, unrounded=outputs))

    def give(self, results: list[Any]) -> Any:
        return tuple(results) if len(results) > 1 else results[0]

    def refuse_out(self, out: Any, what: str) -> None:
        if out is not None:
            raise TypeError(f"{self.method.title}: out cannot be used with {what}")
