"""An operator as a value in compiled code: a global, an argument, or the result of `grad`."""

import inspect
from typing import Any

from numba import types
from numba.core import errors
from numba.core.datamodel.models import OpaqueModel
from numba.core.typing import templates
from numba.extending import (
    NativeValue,
    infer_getattr,
    intrinsic,
    lower_getattr,
    register_model,
    unbox,
)

from actop.functor.functor import Functor
from actop.interop.numba.calls import typed_call


class OperatorType(types.Function):  # type: ignore[misc]
    """numba's type for one operator. The type holds the operator, so its value is empty."""

    def __init__(self, operator: Any, functor: Functor) -> None:
        super().__init__(_template(_call_typer(functor)))
        self._operator, self.grad = operator, types.Function(_template(_grad_typer(operator)))

    def __reduce__(self) -> Any:
        """Pickles the type by its operator, for numba's disk cache."""
        return getattr, (self._operator, "_numba_type_")


def _template(typer: Any) -> Any:
    handle = intrinsic(prefer_literal=True)(typer)
    return templates.make_intrinsic_template(handle, typer, typer.__name__, prefer_literal=True)


def _grad_typer(operator: Any) -> Any:
    def grad(_: Any, wrt: Any = 0) -> Any:
        is_passed = isinstance(wrt, types.Type)
        if is_passed and not isinstance(wrt, types.Literal):
            raise errors.TypingError(f"{operator.__name__}: grad's input must be a constant")
        try:
            slope = operator.grad(wrt.literal_value if is_passed else wrt)
        except (TypeError, ValueError) as error:
            raise errors.TypingError(str(error)) from None
        return slope._numba_type_(wrt if is_passed else types.Omitted(wrt)), _empty

    return grad


def _call_typer(functor: Functor) -> Any:
    signature = functor.signature
    names = (*signature.inputs, *signature.kinds)
    # numba cannot pass keyword-only arguments, so here they are ordinary ones that default to None.
    optional = {*signature.kinds, *signature.input_defaults}
    declared = inspect.Signature(
        [
            inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD).replace(
                default=None if name in optional else inspect.Parameter.empty
            )
            for name in ("_context", *names)
        ]
    )

    def type_call(*args: Any, **keywords: Any) -> Any:
        try:
            given = declared.bind(*args, **keywords).arguments
        except TypeError as error:
            raise errors.TypingError(f"{functor.name}: {error}") from None
        return typed_call(functor, {n: given.get(n, types.Omitted(None)) for n in names})

    type_call.__name__, type_call.__signature__ = functor.name, declared  # type: ignore[attr-defined]
    return type_call


register_model(OperatorType)(OpaqueModel)


@unbox(OperatorType)  # type: ignore[untyped-decorator]
def _(kind: OperatorType, value: Any, unboxing: Any) -> Any:
    return NativeValue(unboxing.context.get_dummy_value())


@infer_getattr
class _Attributes(templates.AttributeTemplate):  # type: ignore[misc]
    """Types an operator's `grad`, since `overload_method` does not take a callable type."""

    key = OperatorType

    def resolve_grad(self, kind: OperatorType) -> Any:
        return kind.grad


@lower_getattr(OperatorType, "grad")  # type: ignore[untyped-decorator]
def _empty(context: Any, *_: Any) -> Any:
    return context.get_dummy_value()
