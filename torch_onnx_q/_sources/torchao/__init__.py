"""This source supports torchao: its operators, its tensor subclasses and its QAT. None of this imports torchao."""

import importlib
from typing import ClassVar, cast

import torch
from torch import nn
from torch.nn.utils import parametrize

from torch_onnx_q import _upstream
from torch_onnx_q._sources._source import Source
from torch_onnx_q._sources.torchao import _operators, _qat, _tensors
from torch_onnx_q._stand_in._adapter import ModuleCopy, Run
from torch_onnx_q._tensor_tools._kinds import derives_from

_QUANTIZERS = "torchao.quantization.qat.fake_quantizer"


class Torchao(Source):
    table = _operators.TABLE
    subclasses = _tensors.READERS
    methods: ClassVar = {
        f"{_QUANTIZERS}.IntxFakeQuantizer": {"forward": _qat.intx_fake_quantize},
        f"{_QUANTIZERS}.Int4WeightFakeQuantizer": {"forward": _qat.int4_fake_quantize},
    }

    def is_quantized(self, module: nn.Module) -> bool:
        return derives_from(type(module), "torchao.quantization") or _joins_a_subclass(module)

    def adapt(self, copy: ModuleCopy, run: Run) -> None:
        """Undo `unwrap_tensor_subclass`, which leaves a weight in parts behind a parametrization that joins them."""
        twin, original = copy.twin, copy.original
        if not parametrize.is_parametrized(original):
            return
        chains = cast("dict[str, parametrize.ParametrizationList]", original.parametrizations)
        if all(len(chain) == 1 and _joins_a_subclass(chain[0]) for chain in chains.values()):
            twin.__class__ = parametrize.type_before_parametrizations(original)
            del _upstream.own_modules(twin)["parametrizations"]
            with torch.no_grad():
                _upstream.own_parameters(twin).update({name: getattr(original, name) for name in chains})

    def register_operators(self) -> None:
        importlib.import_module("torchao.quantization")


def _joins_a_subclass(module: nn.Module) -> bool:
    return derives_from(type(module), "torchao", "UnwrapTensorSubclass")


SOURCE = Torchao()
