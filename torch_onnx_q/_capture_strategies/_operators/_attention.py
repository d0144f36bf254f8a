"""Float attention between quantized layers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torch_onnx_q import _ops
from torch_onnx_q._capture_strategies._table import Check, operator
from torch_onnx_q._graph._fx_nodes import same_sizes


@operator("scaled_dot_product_attention", "MatMul, Softmax, MatMul, or MultiHeadAttention", check=Check.NOTHING)
def _attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *settings: Any) -> Tensor:
    """PyTorch's own fake kernel decomposes the call, which takes a quarter of a language model's trace."""
    dropout, causal, scale, grouped = settings
    usual = all(part.dim() == 4 and isinstance(part.shape[1] * part.shape[3], int) for part in (query, key, value))
    usual = usual and key.shape[1] == value.shape[1] and query.shape[1] % key.shape[1] == 0
    usual = usual and same_sizes(query.shape[:1], key.shape[:1]) and isinstance(scale, (int, float, type(None)))
    if not usual or dropout or not isinstance(causal, bool) or query.dtype != torch.float32:
        attend = torch.ops.aten.scaled_dot_product_attention.default
        return attend(query, key, value, mask, dropout, causal, scale=scale, enable_gqa=grouped)
    return _ops.attention(query, key, value, mask, causal, query.shape[3] ** -0.5 if scale is None else scale)
