"""These checks try PyTorch's kernels where they are known to go wrong, so that an export can say which side errs."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torch_onnx_q._calls._operators import Function
from torch_onnx_q._errors import Unsupported
from torch_onnx_q._ops._weight import Weight
from torch_onnx_q._process._patches import under_engine
from torch_onnx_q._recording._kernel_samples import run_on_samples
from torch_onnx_q._recording._packed import Packed
from torch_onnx_q._recording._trace import untraced
from torch_onnx_q._recording._values import Params, params
from torch_onnx_q._sources.torch_ao._packed_layers import layer_of
from torch_onnx_q._text._log import tolerated

quantized = torch.ops.quantized
_LARGEST_PRODUCT = 255 * 255
_WRAPS = (
    "PyTorch's own kernel is wrong here: the bias of a dead channel overflows int32, and the engine wraps it around. "
    "Quantize under another engine, or give the weight's observer a larger eps."
)


def refuse_if_bias_wraps(
    x: Tensor, packed: Packed, output: Params, kernel: Function, on_floats: Callable[[Tensor], Tensor], axis: int
) -> None:
    """Refuse a layer whose bias overflows qnnpack's int32 sums. `axis` is that of the result's channels."""
    layer, qparams = layer_of(packed), params(x)
    if layer.bias is None or not qparams.is_static or not output.is_static:
        return
    with untraced():
        weight = layer.integer_weight
        sums = layer.bias.double().abs() / weight.scales.flatten() / qparams.scale
        channels = (sums + weight.codes[0].numel() * _LARGEST_PRODUCT >= 2**31).nonzero()[:, 0]
        if not len(channels):
            return
    with tolerated("the kernel cannot be tried on a sample", RuntimeError, TypeError):
        (sample, *_), _, actual = run_on_samples(kernel, [x, packed, output.scale, output.zero_point], {})
        with untraced():
            expected = torch.quantize_per_tensor(
                on_floats(sample.dequantize()), output.scale, output.zero_point, actual.dtype
            )
            steps = (actual.int_repr().int() - expected.int_repr()).index_select(axis, channels).abs()
            wraps = bool((steps > 2).any())
        if wraps:
            raise Unsupported(_WRAPS)


def refuse_if_transposed_kernel_is_wrong(
    shape: list[int], packed: Packed, weight: Weight, settings: Sequence[object], dynamic: bool
) -> None:
    """Refuse a shape on which the kernel returns garbage. Every engine has some, and which depends on the CPU."""
    name, bias = f"conv_transpose{len(shape) - 2}d", layer_of(packed).bias
    with untraced():
        codes = torch.randint(128, shape, generator=torch.Generator().manual_seed(0))  # 7 bits cannot saturate.
        codes.view(-1)[0], codes.view(-1)[-1] = 0, 127
        x = (codes - 64) / 32
        expected = torch.ops.aten.convolution(x, weight.values(), bias, *settings)
        if _is_right(name, packed.real, x, expected, dynamic):
            return
        engine, engines = torch.backends.quantized.engine, set(torch.backends.quantized.supported_engines) - {"none"}
        working = [each for each in sorted(engines) if _is_right_under(each, name, x, weight, settings, dynamic)]
    others = " or ".join(each for each in working if each != engine)
    advice = f"Quantize under {others}, whose kernel is right here." if others else "Leave this layer in float."
    if engine in working:
        raise Unsupported(f"PyTorch unpacks other values than this layer's weight under the {engine} engine. {advice}")
    raise Unsupported(
        f"PyTorch's own kernel returns wrong values for this layer under the {engine} engine, so the model that you "
        f"validated is broken. {advice}"
    )


def _is_right_under(engine: str, name: str, x: Tensor, like: Weight, settings: Sequence[object], dynamic: bool) -> bool:
    """Try an engine's kernel on a new weight, because fbgemm unpacks garbage for some of these shapes."""
    stride, padding, dilation, _, output_padding, groups = settings
    codes = torch.randint(-63, 64, like.codes.shape, generator=torch.Generator().manual_seed(0))
    weight = torch.quantize_per_tensor(codes * 2**-10, 2**-10, 0, torch.qint8)
    expected = torch.ops.aten.convolution(x, weight.dequantize(), None, *settings)
    with under_engine(engine), tolerated(f"{engine} lacks it", RuntimeError):
        real = getattr(quantized, f"{name}_prepack")(weight, None, stride, padding, output_padding, dilation, groups)
        return _is_right(name, real, x, expected, dynamic)
    return False


def _is_right(name: str, real: torch.ScriptObject, x: Tensor, expected: Tensor, dynamic: bool) -> bool:
    if dynamic:
        step, actual = 1 / 32, _second_call(f"{name}_dynamic", x, real, True)
        actual, expected = actual.clamp(-1.9, 1.9), expected.clamp(-1.9, 1.9)
    else:
        step = float(expected.abs().max()) / 120 or 1.0
        actual = _second_call(
            name, torch.quantize_per_tensor(x, 1 / 32, 64, torch.quint8), real, step, 128
        ).dequantize()
    return actual.shape == expected.shape and bool((actual - expected).abs().max() <= 4 * step)


def _second_call(name: str, *args: object) -> Tensor:
    """Return a kernel's second result. Some read unset memory, which can hold zeros at first and old sums later."""
    kernel = getattr(quantized, name)
    kernel(*args)
    return kernel(*args)
