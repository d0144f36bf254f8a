"""This module lets a cache of transformers stand among a model's inputs, as the list of its tensors."""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from torch_onnx_q import _upstream
from torch_onnx_q._errors import ExportError
from torch_onnx_q._process._isolation import export_lock
from torch_onnx_q._process._patches import as_a_list

if TYPE_CHECKING:
    from transformers import Cache, DynamicCache, EncoderDecoderCache

_ADVICE = "Pass a DynamicCache() without a config, which keeps each layer's keys and values whole."


def cache_of(tensors: Iterable[Tensor]) -> DynamicCache:
    """Build a cache from key, value, key, value. No layer drops what has left its window: the mask hides that."""
    from transformers.cache_utils import DynamicCache, DynamicLayer

    cache, parts = DynamicCache(), iter(tensors)
    for key, value in zip(parts, parts):
        layer = DynamicLayer()
        layer.keys, layer.values, layer.is_initialized = key, value, True
        cache.layers.append(layer)
    return cache


def tensors_of(cache: DynamicCache) -> list[Tensor]:
    return [tensor for layer in cache.layers if layer.is_initialized for tensor in (layer.keys, layer.values)]


def mask_with_length(args: Sequence[object], kwargs: Mapping[str, object]) -> tuple[Tensor, int] | None:
    """Return the attention mask of a decoder's call with a cache, and the length that it should have."""
    library = sys.modules.get("transformers.cache_utils")
    named = dict(zip(("input_ids", "attention_mask"), args)) | dict(kwargs)
    new, mask = named.get("input_ids", named.get("inputs_embeds")), named.get("attention_mask")
    caches = [value for value in (*args, *kwargs.values()) if library and type(value) is library.DynamicCache]
    past = tensors_of(caches[0]) if caches else []
    if past and isinstance(new, Tensor) and isinstance(mask, Tensor) and mask.dim() == 2 and new.dim() > 1:
        return mask, past[0].shape[-2] + new.shape[1]
    return None


def _both_caches(cache: EncoderDecoderCache) -> list[Cache]:
    return [cache.self_attention_cache, cache.cross_attention_cache]


def _refuse_if_unusual(cache: Cache, library: types.ModuleType) -> None:
    if type(cache) is library.EncoderDecoderCache:
        for part in _both_caches(cache):
            _refuse_if_unusual(part, library)
        return
    for owner in (cache, *cache.layers):
        if type(owner) not in (library.DynamicCache, library.DynamicLayer, library.DynamicSlidingWindowLayer):
            raise ExportError(f"A {type(owner).__name__} cannot be an input of the file. {_ADVICE}", step="capture")
    if any(layer.is_initialized and layer.get_seq_length() != layer.keys.shape[-2] for layer in cache.layers):
        raise ExportError(f"The cache has dropped tokens that left its sliding window. {_ADVICE}", step="capture")


@contextlib.contextmanager
def caches_as_lists(inputs: object) -> Iterator[None]:
    """Register caches as lists for a block only, since PyTorch's registry is global. A user's own entries stay."""
    pytree, library = _upstream.pytree, sys.modules.get("transformers.cache_utils")
    caches = [leaf for leaf in pytree.tree_leaves(inputs) if library is not None and isinstance(leaf, library.Cache)]
    with contextlib.ExitStack() as stack:
        if library is not None and caches:
            stack.enter_context(export_lock)
            for cache in caches:
                _refuse_if_unusual(cache, library)
            stack.enter_context(as_a_list(library.DynamicCache, tensors_of, cache_of))
            both = library.EncoderDecoderCache
            stack.enter_context(as_a_list(both, _both_caches, lambda parts: both(*parts)))
        yield
