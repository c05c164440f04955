"""Swaps a model's activation modules for actop's."""

from typing import Any

from torch import nn

from actop.nn import replacements
from actop.nn.activation import Activation
from actop.nn.gated import GatedMLP, can_fuse, fused

# The operator for each class, and the attributes that are its parameters.
_TORCH: dict[type, tuple[str, ...]] = {
    nn.ReLU: ("relu",),
    nn.Sigmoid: ("sigmoid",),
    nn.Tanh: ("tanh",),
    nn.Softplus: ("softplus", "beta"),
    nn.ReLU6: ("hardtanh", "min_val", "max_val"),
    nn.LeakyReLU: ("leaky_relu", "negative_slope"),
    nn.PReLU: ("prelu", "weight"),
    nn.Hardtanh: ("hardtanh", "min_val", "max_val"),
    nn.Hardsigmoid: ("hardsigmoid",),
    nn.Hardswish: ("hardswish",),
    nn.Hardshrink: ("hardshrink", "lambd"),
    nn.Softshrink: ("softshrink", "lambd"),
    nn.Threshold: ("threshold", "threshold", "value"),
    nn.ELU: ("elu", "alpha"),
    nn.CELU: ("celu", "alpha"),
    nn.SELU: ("selu",),
    nn.GELU: ("gelu", "approximate"),
    nn.SiLU: ("silu",),
    nn.Mish: ("mish",),
    nn.LogSigmoid: ("log_sigmoid",),
    nn.Softsign: ("softsign",),
    nn.Tanhshrink: ("tanhshrink",),
    nn.GLU: ("glu",),
}
_SPECIAL: dict[type, type[Activation]] = {
    nn.Softplus: replacements.Softplus,
    nn.PReLU: replacements.PReLU,
    nn.GLU: replacements.GLU,
}

# Hugging Face's classes go by name, so that transformers need not be imported.
_TANH_GELU = ("gelu", {"approximate": "tanh"})
_HUGGING_FACE: dict[str, tuple[str, dict[str, Any]]] = {
    "GELUActivation": ("gelu", {}),
    "NewGELUActivation": _TANH_GELU,
    "FastGELUActivation": _TANH_GELU,
    "AccurateGELUActivation": _TANH_GELU,
    "GELUTanh": _TANH_GELU,
    "PytorchGELUTanh": _TANH_GELU,
    "QuickGELUActivation": ("quick_gelu", {}),
    "SiLUActivation": ("silu", {}),
    "MishActivation": ("mish", {}),
    "ReLUSquaredActivation": ("squared_relu", {}),
}
# The names of the functions that some of those classes keep in their attribute `act`.
_ACTS = ("gelu", "mish", "_gelu_python", "_gelu_tanh_python", "_mish_python")
# The classes and `act`s that call `pow` or `softplus`, which autocast on a GPU runs in float32.
_WIDENING = (
    *("NewGELUActivation", "AccurateGELUActivation", "ReLUSquaredActivation"),
    *("_gelu_tanh_python", "_mish_python"),
)


def _act_of(old: nn.Module) -> str | None:
    """The name of the function in a module's attribute `act`, if it has one."""
    act = getattr(old, "act", None)
    return act and getattr(getattr(act, "func", act), "__name__", "?")


def _equivalent(old: nn.Module) -> Activation | None:
    kind = type(old)  # a subclass may compute anything
    if "forward" in vars(old) or (
        isinstance(old, nn.Softplus) and old.threshold < replacements.Softplus.HIDDEN_THRESHOLD
    ):
        return None
    if kind in _TORCH:
        name, *attributes = _TORCH[kind]
        keywords = {attribute: getattr(old, attribute) for attribute in attributes}
    elif kind.__module__ == "transformers.activations" and kind.__name__ in _HUGGING_FACE:
        name, keywords = _HUGGING_FACE[kind.__name__]
        if _act_of(old) not in (None, *_ACTS):
            return None
    else:
        return None
    usual = replacements.InPlace if hasattr(old, "inplace") else replacements.Replacement
    try:
        new = _SPECIAL.get(kind, usual)(name, **keywords)
    except (TypeError, ValueError):  # parameters that actop does not take, such as a negative beta
        return None
    # Hooks, parameters, the training flag and plain attributes carry over.
    carried = {key: value for key, value in vars(old).items() if not callable(value)}
    vars(new).update({key: value for key, value in carried.items() if key not in new.options})
    if kind.__name__ in _WIDENING or _act_of(old) in _WIDENING:
        vars(new).update(widens=True)
    return new


def _gated(old: nn.Module, equivalents: dict[nn.Module, Any]) -> GatedMLP | None:
    if (new := fused(old)) is None:
        return None
    act = old.get_submodule(new.parts[0])
    return new if can_fuse(equivalents[act] or act) else None


def patch(model: nn.Module, gated: bool = False) -> list[str]:
    """Replaces the activation modules that actop can match to rounding; returns their names.

    Parameters, `state_dict` keys, hooks and in-place behaviour stay as they were. With `gated`, it
    also replaces Hugging Face's gated MLPs, to fuse `act(gate) * up`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    equivalents: dict[nn.Module, Any] = {module: _equivalent(module) for module in model.modules()}
    if gated:
        equivalents |= {old: new for old in equivalents if (new := _gated(old, equivalents))}
    swapped = []
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if name and (new := equivalents[module]) is not None:
            parent, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(parent), attribute, new)
            swapped.append(name)
    return swapped
