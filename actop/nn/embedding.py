"""A quantized stand-in for `nn.EmbeddingBag`."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from actop.interop.route import eagerly
from actop.interop.torch.library import TORCH
from actop.kernels.embedding.gpu_steps import MOST_ROWS
from actop.kernels.embedding.work import Mode, Table
from actop.kernels.toolkit.coding import Coding
from actop.layers.embedding.gpu_rows import padded_bytes
from actop.layers.embedding.lookup import look_up
from actop.layers.embedding.quantizing import quantized_parts
from actop.layers.embedding.rows import check_width
from actop.layers.given import given
from actop.ops.lookup import TableSet

_TITLE = "QuantizedEmbeddingBag"
_ALIGNMENT = 16  # in bytes, for a GPU's loads


class QuantizedEmbeddingBag(nn.Module):
    """`nn.EmbeddingBag` for inference, with 4- or 8-bit rows.

    Make one with `from_float`, or make an empty one and load a `state_dict`. With `check=False`, a
    call on a GPU does not wait for the device, and a bad index reads zeros.
    """

    codes: Tensor  # uint8, with rows padded to a multiple of 16 columns
    scale_bias: Tensor  # two float16 for each row, as bytes, so that `.float()` leaves them alone
    form: Tensor  # (bits, width): a `state_dict` of another form may have the same shapes
    _like: Tensor  # has the result's dtype, and follows `.half()`

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        bits: int = 4,
        *,
        mode: Mode = "mean",
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        check: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if bits not in (4, 8):
            raise ValueError(f"{_TITLE}: bits must be 4 or 8, not {bits!r}")
        if mode not in ("sum", "mean"):
            raise ValueError(f'{_TITLE}: mode must be "sum" or "mean", not {mode!r}')
        if not 0 < num_embeddings <= MOST_ROWS:
            raise ValueError(f"{_TITLE}: there must be 1 to {MOST_ROWS} rows, not {num_embeddings}")
        if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
            raise ValueError(
                f"{_TITLE}: padding_idx {padding_idx} is not a row of {num_embeddings}"
            )
        check_width(_TITLE, embedding_dim, bits)
        self.num_embeddings, self.embedding_dim, self.bits = num_embeddings, embedding_dim, bits
        self.mode, self.include_last_offset, self.check = mode, include_last_offset, check
        self.padding_idx = None if padding_idx is None else padding_idx % num_embeddings
        for name, size in zip(("codes", "scale_bias"), self._row_bytes, strict=True):
            zeros = torch.zeros(num_embeddings, size, dtype=torch.uint8, device=device)
            self.register_buffer(name, zeros)
        self.register_buffer("form", torch.tensor([bits, embedding_dim], device=device))
        self.register_buffer("_like", torch.empty(0, dtype=dtype, device=device), persistent=False)

    @classmethod
    def from_float(cls, bag: nn.EmbeddingBag, bits: int = 4, *, check: bool = True) -> Self:
        """Makes a quantized copy of a bag, which may not have `mode="max"` or a `max_norm`."""
        if not isinstance(bag, nn.EmbeddingBag):
            raise TypeError(f"{_TITLE}: bag must be an nn.EmbeddingBag, not {type(bag).__name__}")
        if bag.max_norm is not None:
            raise ValueError(f"{_TITLE}: max_norm changes rows as they are read, and is refused")
        weight = bag.weight
        module = cls(
            bag.num_embeddings,
            bag.embedding_dim,
            bits,
            mode=bag.mode,  # type: ignore[arg-type]
            include_last_offset=bag.include_last_offset,
            padding_idx=bag.padding_idx,
            check=check,
            device=weight.device,
            dtype=weight.dtype,
        )
        for part, rows in quantized_parts("the weight", given("the weight", weight), bits):
            module.codes[part, : rows.codes.shape[1]] = torch.from_numpy(rows.codes)
            module.scale_bias[part] = torch.from_numpy(rows.affine)
        return module.train(bag.training)

    @property
    def _row_bytes(self) -> tuple[int, int]:
        return padded_bytes(self.embedding_dim, self.bits), Coding(self.bits, "float16").pair_bytes

    @eagerly
    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """Pools each bag of rows, from the arguments that `nn.EmbeddingBag` takes."""
        weights, has_last = per_sample_weights, self.include_last_offset
        if weights is not None and weights.shape != input.shape:
            raise ValueError(f"{_TITLE}: per_sample_weights must have the shape of input")
        if input.ndim == 2:
            if offsets is not None:
                raise ValueError(f"{_TITLE}: each row of a 2-D input is a bag: give no offsets")
            offsets, has_last = _row_offsets(input), True
            input, weights = _flat(input), None if weights is None else _flat(weights)
        elif offsets is None or input.ndim != 1:
            raise ValueError(f"{_TITLE}: input must have two axes, or one and come with offsets")
        table, dtype = self._table_set(has_last), self._like.dtype
        return look_up(
            table, input, offsets, weights, self.mode, None, None, dtype, self.check, None
        )

    def _table_set(self, has_last_offset: bool) -> TableSet:
        """The table in the current buffers, which `.to` and `load_state_dict` may replace."""
        codes, affine = self.codes, self.scale_bias
        # A storage that has been freed and made smaller may have its old address again.
        now = [
            (t.data_ptr(), t.untyped_storage().nbytes(), t.shape, t.stride(), t.dtype)
            for t in (codes, affine)
        ]
        key = *now, self.padding_idx
        known, lookups = vars(self).get("_lookups", (None, {}))
        if known != key:
            vars(self)["_lookups"] = key, (lookups := {})
        if has_last_offset not in lookups:
            tables, device = [self._table()], codes.get_device()
            own = TableSet(_TITLE, tables, device, self.padding_idx, has_last_offset)
            lookups[has_last_offset] = own
        return lookups[has_last_offset]

    def _table(self) -> Table:
        places: list[int] = []
        for name, size in zip(("codes", "scale_bias"), self._row_bytes, strict=True):
            buffer = TORCH.admit(f"{_TITLE}: {name}", getattr(self, name))
            shape = (self.num_embeddings, size)
            address = buffer.data_ptr()
            is_placed = address and buffer.device == self.codes.device
            is_dense = buffer.is_contiguous() and not (buffer.is_cuda and address % _ALIGNMENT)
            if (buffer.shape, buffer.dtype) != (shape, torch.uint8) or not (is_placed and is_dense):
                raise ValueError(
                    f"{_TITLE}: {name} must hold contiguous, aligned uint8 data of shape {shape}"
                )
            places += address, size
        return Table(Coding(self.bits, "float16"), self.num_embeddings, self.embedding_dim, *places)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        *_, errors = args
        form, own = state_dict.get(f"{prefix}form"), [self.bits, self.embedding_dim]
        if form is not None and not form.is_meta and form.tolist() != own:
            errors.append(f"{prefix}form: the stored bits and width are {form.tolist()}, not {own}")
        else:
            super()._load_from_state_dict(state_dict, prefix, *args)

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        state.pop("_lookups", None)
        return state

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        sizes = f"{self.num_embeddings}, {self.embedding_dim}"
        return f"{sizes}, bits={self.bits}, mode={self.mode!r}{padding}"


def _row_offsets(input: Any) -> Tensor:
    if input.is_nested:
        return _without_gaps(input).offsets()
    return torch.arange(len(input) + 1, device=input.device) * input.shape[1]


def _flat(tensor: Tensor) -> Tensor:
    return _without_gaps(tensor).values() if tensor.is_nested else tensor.reshape(-1)


def _without_gaps(jagged: Any) -> Any:
    """A jagged tensor without the stray values that `lengths` leaves between its rows."""
    return jagged if jagged.lengths() is None else jagged.contiguous()
