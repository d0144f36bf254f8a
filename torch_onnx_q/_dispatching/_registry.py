"""This module gathers the translations and decompositions of one export."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from torch_onnx_q import _upstream
from torch_onnx_q._ops._opaque_call import OpaqueCall

_BUILT_IN = ("aten", "prims", "quantized")
Translations = Mapping[Any, Callable[..., Any]]


@functools.cache
def _torchlib(opset: int) -> Any:
    return _upstream.ONNXRegistry.from_torchlib(opset_version=opset)


def build_registry(opset: int, ours: Translations, users: Translations) -> Any:
    """Return a registry where the user's entries win over ours, and ours over torchlib's, which are built once."""
    registry = copy.copy(_torchlib(max(opset, _upstream.TORCHLIB_OPSET)))
    registry.functions = {target: list(entries) for target, entries in registry.functions.items()}
    for target, function in (*ours.items(), *users.items()):
        registry.register_op(target, function)
    return registry


def decompositions(registry: _upstream.ONNXRegistry) -> dict[Any, Any]:
    """Return PyTorch's decompositions of the operators that have no translation."""
    translated = frozenset(_upstream.implemented_overloads(registry))
    registered = _upstream.registered_decompositions.items()
    others = {op: rule for op, rule in registered if op.namespace not in _BUILT_IN and op not in translated}
    return {**_decompositions(translated), **{op: rule for op, rule in others.items() if _upstream.has_schema(op)}}


@functools.lru_cache(maxsize=4)
def _decompositions(translated: frozenset[Any]) -> dict[Any, Any]:
    table = _upstream.decomposition_table(set(translated))
    # An operator of the user's may be defined again later, so only PyTorch's own are remembered.
    return {target: rule for target, rule in table.items() if target.namespace in _BUILT_IN}


def translate_opaque(calls: Sequence[OpaqueCall], users: Translations) -> Callable[..., Any]:
    """Return the translation of `opaque`, which calls the user's function for the operator that a node stands for."""

    def translate(operator: str, key: int, tensors: list[ir.Value], shape: object, dtype: object) -> Any:
        remaining = iter(tensors)
        ordered = _upstream.pytree.tree_map(lambda leaf: next(remaining) if leaf is ... else leaf, calls[key].arguments)
        return (calls[key].translate or users[calls[key].overload])(*ordered)

    return translate
