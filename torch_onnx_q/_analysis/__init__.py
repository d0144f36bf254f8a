"""`analyze()`: what is in a model, and what stands between it and ONNX."""

from __future__ import annotations

from typing import Any

import torch

from torch_onnx_q._analysis._result import Analysis, from_conversion
from torch_onnx_q._conversion import Conversion
from torch_onnx_q._isolation import isolated
from torch_onnx_q._request import Request

__all__ = ["Analysis", "analyze", "analyze_request", "from_conversion"]


def analyze(model_or_exported_program: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Analysis:
    """Describe a model and list its unsupported operators. It writes no file, and does not raise on such a model."""
    args = (args,) if isinstance(args, torch.Tensor) else tuple(args)
    return analyze_request(Request(model_or_exported_program, args, dict(kwargs or {}), optimize=False))


def analyze_request(request: Request, raising: tuple[type[Exception], ...] = ()) -> Analysis:
    conversion = Conversion(request)
    with isolated():
        try:
            conversion.capture()
            conversion.decompose()
            conversion.translate()
        except raising:
            raise
        except Exception as error:
            return from_conversion(conversion, error)
        return from_conversion(conversion, None)
