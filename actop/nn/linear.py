"""A quantized stand-in for `nn.Linear`."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from actop.kernels.toolkit.coding import Grouped
from actop.layers.products import linear
from actop.layers.quantized.packing import form_of
from actop.layers.quantized.weight import QuantizedWeight
from actop.nn.quantizers import Quantizer

_TITLE = "QuantizedLinear"


class QuantizedLinear(nn.Module):
    """`nn.Linear` with a frozen weight of 4 or 8 bits. Gradients reach the input and the bias.

    Make one with `from_float`, `from_quantizer` or `from_weight`, or make an empty one and load a
    `state_dict`.
    """

    rows: Tensor  # packed, as bytes, so that `.half()` leaves the scales alone
    form: Tensor  # (bits, inputs, group size or 0, bits of a scale), for a `state_dict` to say
    bias: nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        bits: int = 4,
        group_size: int | None = 32,
        *,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self._hold(form_of(bits, in_features, group_size), out_features, device)
        zeros = torch.zeros(out_features, device=device, dtype=dtype)
        self.register_parameter("bias", nn.Parameter(zeros) if bias else None)

    def _hold(self, form: Grouped, outputs: int, device: Any) -> None:
        self.bits, self.affine, self.in_features, self.group_size = form
        self.out_features = outputs
        zeros = torch.zeros(outputs, form.row_bytes, dtype=torch.uint8, device=device)
        self.register_buffer("rows", zeros)
        self.register_buffer("form", torch.tensor(_numbers(form), device=device))

    @classmethod
    def from_weight(cls, weight: QuantizedWeight, bias: Tensor | None = None) -> Self:
        """Makes a module with a copy of this weight. A `bias` that is a parameter is shared."""
        outputs, inputs = weight.shape
        if bias is not None and tuple(bias.shape) != (outputs,):
            raise ValueError(
                f"{_TITLE}: bias must have shape {(outputs,)}, not {tuple(bias.shape)}"
            )
        module = cls(inputs, outputs, False, weight.bits, weight.group_size, device="meta")
        module._hold(weight._form, outputs, weight.device)
        module.rows.copy_(weight._tensor())
        module.bias = bias if isinstance(bias, nn.Parameter | None) else nn.Parameter(bias)
        return module

    @classmethod
    def from_float(cls, linear: nn.Linear, bits: int = 4, group_size: int | None = 32) -> Self:
        """Makes a quantized copy of an `nn.Linear`."""
        weight = QuantizedWeight.quantize(_weight_of(linear), bits, group_size)
        return cls.from_weight(weight, _copy(linear.bias)).train(linear.training)

    @classmethod
    def from_quantizer(cls, linear: nn.Linear, quantizer: Quantizer) -> Self:
        """Makes a copy of an `nn.Linear` with the levels that a fake quantizer gives its weight.

        The levels are kept to float32's rounding. The quantizer has up to 8 bits, and one scale or
        one for each output.
        """
        weight = _weight_of(linear)
        if not isinstance(quantizer, Quantizer):
            raise TypeError(
                f"{_TITLE}: quantizer must be one of actop's, not {type(quantizer).__name__}"
            )
        step, zero_point, low, high = quantizer.grid()
        if high - low > 255:
            raise ValueError(
                f"{_TITLE}: the quantizer has {high - low + 1} levels, and 8 bits hold 256"
            )
        if (1, 1, *step.shape)[-1] != 1 or step.ndim > 2:
            raise ValueError(
                f"{_TITLE}: the quantizer must have one scale, or one for each output as "
                f"({len(weight)}, 1), not {tuple(step.shape)}"
            )
        with torch.no_grad():
            levels = quantizer(weight.to(step.dtype)) / step
        if not levels.isfinite().all():
            raise ValueError(f"{_TITLE}: the weight or the quantizer holds NaN or infinity")
        codes = (levels.round() + (zero_point - low)).clamp(0, high - low).to(torch.uint8)
        scale, bias = (x.float().expand(len(weight), 1) for x in (step, (low - zero_point) * step))
        own = QuantizedWeight.from_codes(codes, scale, bias, 4 if high - low < 16 else 8)
        return cls.from_weight(own, _copy(linear.bias)).train(linear.training)

    @property
    def weight(self) -> QuantizedWeight:
        """A `QuantizedWeight` that views the current buffer. `F.linear` takes it too."""
        return QuantizedWeight(Grouped(*self._options), self.rows)

    @property
    def _options(self) -> tuple[int, str, int, int | None]:
        return self.bits, self.affine, self.in_features, self.group_size

    def forward(self, input: Tensor) -> Tensor:
        y: Tensor = linear._on_packed(input, self.rows, self._options, self.bias)
        return y

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        """The stored scales may be wider or narrower than this module's, as their values needed."""
        *_, errors = args
        form, stored = Grouped(*self._options), state_dict.get(f"{prefix}form")
        if stored is not None and not stored.is_meta and stored.tolist() != _numbers(form):
            other = form._replace(affine="float32" if self.affine == "float16" else "float16")
            if stored.tolist() != _numbers(other):
                errors.append(
                    f"{prefix}form: the stored bits, inputs and group size are "
                    f"{stored.tolist()[:3]}, not {_numbers(form)[:3]}"
                )
                return
            if getattr(state_dict.get(f"{prefix}rows"), "shape", ()) != (
                self.out_features,
                other.row_bytes,
            ):
                errors.append(
                    f"{prefix}rows: they do not have the {self.out_features} rows of {prefix}form"
                )
                return
            self._hold(other, self.out_features, self.rows.device)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def extra_repr(self) -> str:
        sizes = f"{self.in_features}, {self.out_features}, bias={self.bias is not None}"
        return f"{sizes}, bits={self.bits}, group_size={self.group_size}"


def _numbers(form: Grouped) -> list[int]:
    return [form.bits, form.inputs, form.group_size or 0, form.coding.pair_bytes * 4]


def _weight_of(linear: nn.Linear) -> Tensor:
    if not isinstance(linear, nn.Linear):
        raise TypeError(f"{_TITLE}: linear must be an nn.Linear, not {type(linear).__name__}")
    if linear.weight.is_meta:
        raise ValueError(f"{_TITLE}: a weight on the meta device has no values to quantize")
    return linear.weight.detach()


def _copy(bias: Tensor | None) -> nn.Parameter | None:
    return None if bias is None else nn.Parameter(bias.detach().clone(), bias.requires_grad)


def quantize_linears(model: nn.Module, bits: int = 4, group_size: int | None = 32) -> list[str]:
    """Replaces every plain `nn.Linear` within a model, and returns their names.

    It leaves subclasses, and layers that are pruned or parametrized. Layers that shared a weight
    share its codes. Whatever else reads that weight, such as a tied embedding, keeps it as it is.
    Biases and hooks carry over. After an error, nothing has changed.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if type(model) is nn.Linear:
        raise TypeError(f"a lone nn.Linear cannot be replaced in place: use {_TITLE}.from_float")
    form_of(bits, 1, group_size)
    named = [(n, m) for n, m in model.named_modules(remove_duplicate=False) if _is_plain(m)]
    by_weight: dict[Tensor, QuantizedLinear] = {}
    by_module: dict[nn.Module, QuantizedLinear] = {}
    for name, old in named:
        try:
            first = by_weight.get(old.weight) or QuantizedLinear.from_float(old, bits, group_size)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        by_weight[old.weight] = first
        by_module.setdefault(old, _in_place_of(old, first))
    for name, old in named:
        model.set_submodule(name, by_module[old])
    return [name for name, _ in named]


def _is_plain(module: nn.Module) -> bool:
    """A subclass may compute anything, and pruning or `weight_norm` makes the weight anew."""
    is_own = type(module) is nn.Linear and "forward" not in vars(module)
    names = [name for name, _ in (*module.named_parameters(), *module.named_buffers())]
    return is_own and names in (["weight"], ["weight", "bias"]) and bool(module.in_features)


def _in_place_of(old: nn.Module, quantized: QuantizedLinear) -> QuantizedLinear:
    """Makes a module with the buffers of `quantized`, and the bias, hooks and flags of `old`."""
    new = QuantizedLinear(1, 0, bias=False, device="meta")
    tables = "_parameters", "_buffers", "_modules"
    vars(new).update(vars(quantized) | vars(old) | {name: vars(new)[name] for name in tables})
    new.rows, new.form, new.bias = quantized.rows, quantized.form, old.bias  # type: ignore[assignment]
    return new
