"""`QuantizedWeight`, as users make and hold it."""

import sys
from functools import partial
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import NDArray

from actop.arrays.cuda_libraries import CUPY, NUMBA
from actop.arrays.imports import has_instance
from actop.arrays.library import CPU, Library, device_name
from actop.arrays.numpy_library import NUMPY
from actop.interop.route import eagerly, has_proxy, library_of
from actop.kernels.toolkit.coding import Grouped
from actop.launch.cuda import compiler
from actop.launch.cuda.devices import gpu
from actop.launch.cuda.memory import Memory
from actop.layers.given import Given, device_number, device_text, given
from actop.layers.quantized import packing
from actop.layers.quantized.packing import Bytes
from actop.layers.quantizing import chunks

FORMAT_VERSION = 1


class _GpuRows:
    """Packed rows in GPU memory of actop's own, which every array library can view."""

    def __init__(self, rows: Bytes, device: int) -> None:
        self.shape, self.device = rows.shape, device
        self._memory = Memory(gpu(device), max(rows.nbytes, 1))
        self._memory.write(np.ascontiguousarray(rows))
        data = self._memory.address, False
        self.__cuda_array_interface__ = {
            "shape": rows.shape,
            "typestr": "|u1",
            "data": data,
            "version": 3,
        }

    def read(self, part: slice) -> Bytes:
        first, last, _ = part.indices(self.shape[0])
        rows = np.empty((last - first, self.shape[1]), np.uint8)
        self._memory.read(rows, first * self.shape[1])
        return rows


class QuantizedWeight:
    """A weight for `linear`, as (outputs, inputs), in 4 or 8 bits.

    A value is code * scale + bias, with a scale and a bias for each group of inputs. Make one with
    `quantize`, `from_codes` or `from_gguf`.
    """

    def __init__(self, _form: Grouped | None = None, _rows: Any = None) -> None:
        if not isinstance(_form, Grouped):
            raise TypeError("make a QuantizedWeight with its quantize, from_codes or from_gguf")
        self._form, self._options = _form, tuple(_form)
        self._rows = _rows  # a NumPy array, `_GpuRows`, or a module's tensor
        self._views: dict[type, Any] = {}  # by the type of the array that they meet

    @classmethod
    def _packed(cls, form: Grouped, source: Given, parts: packing.Parts) -> Self:
        return cls._on(source.device, *packing.pack(form, source.shape[0], parts))

    @classmethod
    def _on(cls, device: int, form: Grouped, rows: Bytes) -> Self:
        return cls(form, rows if device == CPU else _GpuRows(rows, device))

    @classmethod
    def quantize(cls, weight: Any, bits: int = 4, group_size: int | None = 32) -> Self:
        """Rounds a float matrix (outputs, inputs) to each group's levels, on the matrix's device.

        It reads a few rows at a time. `group_size` is a multiple of 16, or None for whole rows.
        Each value stays within one step of its group's range, `(max - min) / (2^bits - 1)`, and
        usually within half.
        """
        matrix = given("weight", weight)
        form = packing.form_of(bits, matrix.shape[1], group_size)
        return cls._packed(form, matrix, partial(packing.quantized, matrix, form))

    @classmethod
    def from_codes(
        cls, codes: Any, scale: Any, bias: Any, bits: int = 4, group_size: int | None = None
    ) -> Self:
        """Makes a weight from integer codes (outputs, inputs), and each group's scale and bias.

        The codes are one to an element, and `scale` and `bias` are (outputs, groups). Nothing is
        lost, unless those are float64 with more digits than float32 has.

        Without `group_size`, the groups are equal if their size is then a multiple of 16. Otherwise
        the size is the one power of two, or else the one multiple of 16, that gives so many groups.
        """
        arrays = given("codes", codes), given("scale", scale), given("bias", bias)
        if "int" not in arrays[0].dtype:
            raise TypeError(f"codes must be integers, such as uint8, not {arrays[0].dtype}")
        form = packing.form_of(bits, arrays[0].shape[1], group_size)
        form = form._replace(group_size=packing.group_size_of(*arrays, form.group_size))
        return cls._packed(form, arrays[0], partial(packing.of_codes, *arrays, form.bits))

    @classmethod
    def from_gguf(cls, data: Any, kind: Any) -> Self:
        """Makes a weight, without loss, from GGUF blocks of the kind "Q4_0", "Q4_1" or "Q8_0".

        `data` is uint8 (outputs, bytes), as the package `gguf` reads a tensor.
        """
        blocks = given("data", data)
        form = packing.gguf_form(blocks, kind)
        return cls._packed(form, blocks, partial(packing.of_gguf, blocks, form))

    @property
    def shape(self) -> tuple[int, int]:
        """The weight's (outputs, inputs)."""
        return self._rows.shape[0], self._form.inputs

    @property
    def bits(self) -> int:
        """The bits of a code, 4 or 8."""
        return self._form.bits

    @property
    def group_size(self) -> int | None:
        """The number of inputs that share a scale and a bias, or None for whole rows."""
        return self._form.group_size

    @property
    def nbytes(self) -> int:
        """The bytes that the codes, scales and biases take."""
        return self.shape[0] * self._form.row_bytes

    @property
    def device(self) -> str:
        """The device that holds the weight, as a string that `to` takes."""
        return device_text(self._reader().device)

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        """Without this, NumPy would decode it row by row at every call that is given it."""
        raise TypeError("only linear takes a QuantizedWeight: for an array, call its dequantize")

    def __repr__(self) -> str:
        groups = f"groups of {self.group_size}" if self.group_size else "whole rows"
        return f"<actop.QuantizedWeight: {self.shape}, {self.bits} bits, {groups}>"

    def _reader(self) -> Given | _GpuRows:
        return self._rows if isinstance(self._rows, _GpuRows) else given("weight", self._rows)

    def _on_host(self) -> Bytes:
        return self._reader().read(slice(None))

    def to(self, device: Any) -> Self:
        """Returns a copy on `"cpu"`, or on a GPU such as `"cuda:0"`.

        One on a GPU serves tensors, CuPy arrays and numba arrays alike.
        """
        number, rows = device_number(device), self._on_host()
        return self._on(number, self._form, rows.copy() if number == CPU else rows)

    def dequantize(self) -> NDArray[np.float32]:
        """Returns all the values, as a float32 NumPy array."""
        values, reader = np.empty(self.shape, np.float32), self._reader()
        for part in chunks(*self.shape):
            values[part] = packing.values(reader.read(part), self._form)
        return values

    @eagerly
    def __getitem__(self, rows: Any) -> Any:
        """Returns these rows in float32, as `weight[token_ids]` does for a tied embedding.

        Indices in a tensor or on a GPU give the same kind of array, and checking them waits for the
        GPU.
        """
        if isinstance(rows, tuple):
            raise TypeError("a QuantizedWeight is indexed by rows alone")
        library = library_of([rows])
        if library is NUMPY:
            return self._on_host_at(rows)
        if library is NUMBA:
            return compiler.load_numba_cuda().to_device(self[CUPY.namespace.asarray(rows)].get())
        if "int" not in library.dtype(rows):
            raise IndexError(f"rows must be integers, not {rows.dtype}")
        for index in map(int, library.extremes(rows) if 0 not in rows.shape else ()):
            self._check_row(index)
        if not library.is_torch:
            return packing.values(self._view(rows)[rows], self._form)
        if rows.is_cpu and self.device == "cpu":
            return library.namespace.from_numpy(self._on_host_at(rows.numpy()))
        from actop.ops.product.coded_tensors import decoded

        return decoded(self._view(rows)[rows.long()], self._form)

    def _check_row(self, index: int) -> None:
        if not -len(self) <= index < len(self):
            raise IndexError(f"there is no row {index} among {len(self)}")

    def _on_host_at(self, rows: Any) -> Any:
        if isinstance(self._rows, np.ndarray):  # as for each token of a text, so without a reader
            return packing.values(self._rows[rows], self._form)
        if (reader := self._reader()).device == CPU:
            return packing.values(self._on_host()[rows], self._form)
        numbers = np.arange(len(self))[rows]
        found = np.empty((*numbers.shape, self._form.row_bytes), np.uint8)
        for place, number in np.ndenumerate(numbers):
            found[place] = reader.read(slice(number, number + 1))
        return packing.values(found, self._form)

    def _view(self, x: Any) -> Any:
        """The packed rows as an array of the same library as `x`."""
        view = self._views.get(type(x))
        return self._new_view(x) if view is None else view

    @eagerly
    def _new_view(self, x: Any) -> Any:
        library: Library = library_of([x])
        if has_proxy([x]) or library.is_torch:
            return self._tensor(type(x))
        if ((device := self._reader().device) == CPU) != (library is NUMPY):
            own = "the CPU" if library is NUMPY else "a GPU"
            raise ValueError(
                f"the weight is on {device_name(device)}, and the other array on {own}: "
                "move the weight with its method `to`"
            )
        if library is NUMPY:
            view = self._on_host()
        elif library is CUPY:
            view = library.namespace.asarray(self._rows)
        else:
            view = compiler.load_numba_cuda().as_cuda_array(self._rows)
        return self._views.setdefault(type(x), view)

    def _tensor(self, kind: type = object) -> Any:
        torch, rows = sys.modules["torch"], self._rows
        if has_instance([rows], "torch", "Tensor"):
            return rows
        with torch.inference_mode(False):  # autograd could not save an inference tensor
            tensor = torch.as_tensor(rows, device=self.device)
        # A tracer may have made a stand-in, which must not outlive its trace.
        return self._views.setdefault(kind, tensor) if type(tensor) is torch.Tensor else tensor

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any, keywords: Any = None) -> Any:
        """Serves `F.linear`. Its presence also keeps torch's fused layers from reading a weight."""
        if function is not sys.modules["torch"].nn.functional.linear:
            return NotImplemented
        from actop.layers.products import linear

        return (lambda input, weight, bias=None: linear(input, weight, bias))(
            *args, **keywords or {}
        )

    def __getstate__(self) -> dict[str, Any]:
        stored = {"format_version": FORMAT_VERSION, "device": self.device, "rows": self._on_host()}
        return stored | self._form._asdict()

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (version := state["format_version"]) != FORMAT_VERSION:
            raise ValueError(f"this weight has format {version}, and needs a later actop")
        form, rows = Grouped(*(state[name] for name in Grouped._fields)), state["rows"]
        rows = np.require(rows, np.uint8, ["C", "W"])
        vars(self).update(vars(self._on(device_number(state["device"]), form, rows)))
