"""These classes export the modules with which a toolkit simulates quantization, by running and probing each."""

import abc
import copy
import functools
from typing import ClassVar

import torch
from torch import Tensor, nn

from torch_onnx_q._calls._position import MODULE_CALL
from torch_onnx_q._custom_quantizers._qparams import ANY_SHAPE, QParams, find_qparams
from torch_onnx_q._custom_quantizers._rule import follow
from torch_onnx_q._errors import ExportError, Unsupported, summarize
from torch_onnx_q._graph._fx_nodes import example_size
from torch_onnx_q._process._patches import as_if_not_exporting, in_onnx_export, uncompiled
from torch_onnx_q._recording._trace import current, untraced
from torch_onnx_q._recording._values import Scalar, dequantize_weight, from_codes, name_of, to_codes
from torch_onnx_q._sources._modules import between_labels, set_forward
from torch_onnx_q._sources._source import Source
from torch_onnx_q._stand_in._adapter import ModuleCopy, Run
from torch_onnx_q._text._log import tolerated
from torch_onnx_q._text._paths import qualified

_SMALLEST_WEIGHT = 64


class QuantizerSource(Source, abc.ABC):
    """A `QuantizerSource` supports a toolkit, and needs to say only which of its modules are quantizers."""

    library: ClassVar[str]

    @abc.abstractmethod
    def is_quantizer(self, module: nn.Module) -> bool: ...

    def is_quantized(self, module: nn.Module) -> bool:
        return self.is_quantizer(module)

    def adapt(self, copy: ModuleCopy, run: Run) -> None:
        if self.is_quantizer(copy.original):
            quantizer = _Quantizer(copy)
            set_forward(copy, run, self.library, quantizer.record if run.tracing else quantizer.run_uncompiled)


class _Quantizer:
    def __init__(self, modules: ModuleCopy) -> None:
        self._twin, self._original = modules.twin, modules.original

    def run_uncompiled(self, x: Tensor) -> Tensor:
        with in_onnx_export(False), uncompiled():
            return type(self._twin).forward(self._twin, x)

    def _run(self, x: Tensor) -> Tensor:
        """Run a new copy of the quantizer, since it may keep statistics or the shape of its input."""
        with as_if_not_exporting(), uncompiled():
            private = copy.deepcopy(self._original).cpu().eval()
            return type(private).forward(private, x).as_subclass(Tensor)

    def _trace_through(self, x: Tensor) -> Tensor:
        try:
            with in_onnx_export(False):
                return type(self._twin).forward(self._twin, x)
        except ExportError:
            raise
        except Exception as error:
            advice = "Calibrate it, with static ranges."
            raise Unsupported(
                f"It has no fixed scale and zero point, and its code cannot be traced. {advice} {summarize(error)}"
            ) from error

    def record(self, x: Tensor) -> Tensor:
        trace = current()
        trace.has_read_modules = True
        trace.position.count_call(MODULE_CALL)
        if not isinstance(x, Tensor) or not x.is_floating_point():
            return self._trace_through(x)
        if (real := trace.constant(x)) is not None:
            return self._on_a_constant(x, real)
        shape = list(x.shape)
        with untraced():
            if self._is_no_op():
                return x
            qparams = self._static_qparams(shape)
        if qparams is None:
            return between_labels(self._trace_through, x)
        label_input = not qparams.is_per_tensor_integer  # Otherwise the output's label reaches the codes, and says all.
        return between_labels(functools.partial(quantize_dequantize, qparams=qparams), x, label_input)

    def _is_no_op(self) -> bool:
        sample = torch.randn(ANY_SHAPE, generator=torch.Generator().manual_seed(0))
        with tolerated("a quantizer does not take any shape", Exception):
            return torch.equal(self._run(sample.clone()), sample)
        return False

    def _static_qparams(self, shape: list[int]) -> QParams | None:
        qparams = find_qparams(self._run)
        if qparams is not None and qparams.scale.numel() == qparams.zero_point.numel() == 1:
            return qparams
        qparams = find_qparams(self._run, list(map(example_size, shape)))
        counts = () if qparams is None else torch.broadcast_shapes(qparams.scale.shape, qparams.zero_point.shape)
        return qparams if all(count == 1 or isinstance(size, int) for count, size in zip(counts, shape)) else None

    def _on_a_constant(self, x: Tensor, real: Tensor) -> Tensor:
        name, results = name_of(x), []

        def compute() -> Tensor:
            results.append(self._run(real.clone()))
            return results[-1]

        with untraced():
            weight = follow(compute, name) if real.dim() > 1 else None
            values = results[-1] if results else compute()
            is_no_op = weight is None and torch.equal(values, real)
        if weight is not None:
            return dequantize_weight(weight).to(values.dtype)
        if is_no_op:
            return x
        if real.dim() > 1 and values.numel() >= _SMALLEST_WEIGHT:
            current().warn(
                "A toolkit quantizes a weight in a way that is not recognised. The file stores its results as floats. "
                "Use an integer or float8 format for this layer."
            )
        return current().store(values, name)


def quantize_dequantize(x: Tensor, qparams: QParams) -> Tensor:
    """Quantize and dequantize a traced activation."""
    with untraced():
        is_single = qparams.scale.numel() == qparams.zero_point.numel() == 1
        numbers = (float(qparams.scale), int(qparams.zero_point)) if is_single else None
        zeros = qparams.zero_point.to(qparams.dtype) if qparams.zero_point.any() else None
    scale: Scalar
    zero_point: Scalar
    if numbers is not None:
        scale, zero_point = numbers
    else:
        trace = current()
        scale = trace.store(qparams.scale, qualified(trace.position.module, "scale"))
        zero_point = 0 if zeros is None else trace.store(zeros, qualified(trace.position.module, "zero_point"))
    if qparams.dtype.is_floating_point:
        return ((x.float() / scale).clamp(qparams.low, qparams.high).to(qparams.dtype).float() * scale).to(x.dtype)
    codes = to_codes(x, scale, zero_point, qparams.low, qparams.high, qparams.dtype)
    return from_codes(codes, scale, zero_point).to(x.dtype)
