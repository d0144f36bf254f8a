"""Attention with as little scaffolding as its mask allows."""

from __future__ import annotations

from torch_onnx_q._fx_passes._context import Context


def fuse_attention(context: Context) -> None:
    pass
