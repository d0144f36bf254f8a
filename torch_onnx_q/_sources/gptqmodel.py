"""This source supports GPTQ and AWQ through gptqmodel. Its layers repack on their first call, each in its own way."""

import dataclasses
import functools
import importlib
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from torch_onnx_q._custom_quantizers._rule import follow
from torch_onnx_q._errors import Unsupported
from torch_onnx_q._ops._weight import Weight
from torch_onnx_q._process._patches import as_if_not_exporting
from torch_onnx_q._recording._trace import current, untraced
from torch_onnx_q._recording._values import dequantize_weight
from torch_onnx_q._sources._int4_kernel import unpack_int4
from torch_onnx_q._sources._modules import (
    LayerSource,
    ReadLayer,
    copy_on_cpu,
    linear,
    private_copy,
)
from torch_onnx_q._tensor_tools._kinds import derives_from
from torch_onnx_q._text._log import tolerated

_LEAST_AGREEMENT = 0.05  # Relative error. A 16-bit kernel is ten times closer, and a misread layer far off.
_HADAMARD = torch.tensor([[1.0, 1.0], [1.0, -1.0]])
_MOST_HALVINGS = 7  # Of the inner factor.
_ADVICE = "Load the model with backend='torch' in its quantization config, and export it before it runs."


def _repacked(name: str, private: Any) -> Weight:
    """Read a weight packed for PyTorch's 4-bit kernel, which has offsets, and the columns sorted by group."""
    weight = unpack_int4(name, private.qweight, private.group_size, private.scales_and_zeros)
    offset = torch.zeros(()) if weight.offsets is None else weight.offsets.float()
    zero_point = (8 - offset / weight.scales.float()).nan_to_num(0, 0, 0).round()
    return _in_own_order(name, private, (weight.codes + 8).to(torch.uint8), weight.scales, zero_point)


def _repacked_for_avx512(name: str, private: Any) -> Weight:
    unpack = importlib.import_module("gptqmodel.nn_modules.qlinear.torch_cpu_avx512").unpack_hf_int4
    codes = unpack(private.qweight, out_features=private.out_features, in_features=private.in_features)
    scales = private.scales.T.to(private._dequant_scales_dtype)  # The kernel has widened them.
    return _in_own_order(name, private, codes.to(torch.uint8), scales.contiguous(), private.qzeros.T.contiguous())


def _in_own_order(name: str, private: Any, codes: Tensor, scales: Tensor, zero_point: Tensor) -> Weight:
    sorted_columns = getattr(private, "ret_idx", None)
    if sorted_columns is None or torch.equal(sorted_columns, sorted_columns.sort().values):
        return Weight.of(name, codes, scales, zero_point).compact()
    restored = Weight.of(name, codes[:, sorted_columns.argsort()], scales, zero_point)
    return dataclasses.replace(restored, order=private.g_idx).compact()


def _by_own_arithmetic(name: str, private: Any) -> Weight | None:
    if derives_from(type(private), "gptqmodel", "AWQuantLinear") and not hasattr(private, "dequantize_weight"):
        dequantize = importlib.import_module("gptqmodel.quantization.awq.utils.packing_utils").dequantize_gemm
        operands = (private.qweight, private.qzeros, private.scales, private.bits, private.group_size)
        return follow(lambda: dequantize(*operands).t(), name)
    if _is_a_table(private):
        return follow(lambda: type(private).dequantize_weight(private), name)
    return follow(lambda: type(private).dequantize_weight(private).t(), name)


def _read(name: str, module: nn.Module) -> Weight | None:
    private = copy_on_cpu(module)
    private._triton_dequant_enabled = False
    if getattr(private, "scales_and_zeros", None) is not None:
        return _repacked(name, private)
    if derives_from(type(private), "gptqmodel", "TorchCpuAvx512Linear") and private._cpu_transformed:
        return _repacked_for_avx512(name, private)
    return _by_own_arithmetic(name, private)


def _is_a_table(module: nn.Module) -> bool:
    return derives_from(type(module), "gptqmodel", "TorchQuantEmbeddings")


def _run(private: Any, x: Tensor) -> Tensor:
    vars(private).pop("dequantize_weight", None)  # It is compiled, and bound to the user's module.
    return type(private).forward(private, x)


def _agrees(weight: Weight, module: nn.Module, dtype: torch.dtype) -> bool:
    """Tell whether the weight gives the layer's results. An unknown kernel may lay the same buffers out otherwise."""
    private, values = private_copy(module), weight.values()
    private.adapter, private.online_full_had = None, False
    if _is_a_table(module):
        sample = torch.arange(min(len(values), 8))
        ours = values[sample]
    else:
        sample = torch.randn(4, values.shape[1], generator=torch.Generator().manual_seed(0)).to(dtype)
        ours = functional.linear(sample.float(), values, None if private.bias is None else private.bias.float().cpu())
    theirs = _run(private, sample.to(private.qweight.device)).float().cpu()
    return bool((ours - theirs).norm() <= _LEAST_AGREEMENT * theirs.norm())


def _rotated(module: nn.Module, x: Tensor) -> Tensor:
    """Apply a layer's online Hadamard transform, as two small matmuls of which it is the Kronecker product."""
    if not getattr(module, "online_full_had", False):
        return x
    width, count = x.shape[-1], cast(int, module.K)
    with untraced():
        halvings = (width // count).bit_length() - 1
        outer = torch.ones(1, 1) if count == 1 else module.get_buffer("had_K").float().cpu()
        left = functools.reduce(torch.kron, [outer, *[_HADAMARD] * (halvings - min(halvings, _MOST_HALVINGS))])
        right = functools.reduce(torch.kron, [torch.ones(1, 1), *[_HADAMARD] * min(halvings, _MOST_HALVINGS)])
    left, right = (current().store(matrix, f"hadamard_{len(matrix)}") for matrix in (left, right))
    return ((left @ x.float().unflatten(-1, (len(left), len(right))) @ right).flatten(-2) / width**0.5).to(x.dtype)


class GptqModel(LayerSource):
    library = package = "gptqmodel"

    def reads(self, module: nn.Module) -> bool:
        return derives_from(type(module), "gptqmodel", "BaseQuantLinear")

    def run(self, private: Any, x: Tensor) -> object:
        return _run(private, x)

    def record(self, layer: ReadLayer, x: Tensor) -> Tensor:
        module, dtype = layer.module, x.dtype
        weight = None
        with untraced(), as_if_not_exporting(), tolerated("a layer of gptqmodel cannot be read", Exception):
            found = _read(layer.weight_name, module)
            weight = found if found is not None and _agrees(found, module, dtype) else None
        if weight is None:
            raise Unsupported(f"Its kernel, {type(module).__name__}, has a layout that is not known. {_ADVICE}")
        if _is_a_table(module):
            return functional.embedding(x, dequantize_weight(weight)).to(module.scales.dtype)
        y = linear(_rotated(module, x), weight, module.bias).to(dtype)
        return module.adapter.apply(x=x, out=y) if module.adapter else y


SOURCE = GptqModel()
