"""This module turns a decoder's cache into plain tensors and back. A prompt shows which tensors there are."""

import dataclasses
from collections.abc import Iterator, Sequence

from torch import Tensor
from transformers import DynamicCache, PreTrainedModel, cache_utils
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from torch_onnx_q._arguments._caches import cache_of
from torch_onnx_q._arguments._graph_spec import Convolution, KeyValue, LayerState, Recurrent
from torch_onnx_q._errors import UnusableCheckpoint
from torch_onnx_q._sources._mixers import TOKENS, NewTokens, is_a_mixer

_OF_ATTENTION = (DynamicLayer, DynamicSlidingWindowLayer)
_OF_HYBRIDS = (
    *("LinearAttentionLayer", "LinearAttentionAndFullAttentionLayer"),
    *("LinearAttentionAndSlidingWindowAttentionLayer", "DummyLayer"),
)
_TABLES = {Convolution: "conv_states", Recurrent: "recurrent_states"}


@dataclasses.dataclass(frozen=True)
class Slot:
    """A `Slot` is the place of one state in a cache."""

    kind: type[LayerState]
    layer: int
    index: int = 0  # Among the layer's states of this kind.

    @property
    def scope(self) -> str:
        return f"{self.layer}.{self.index}" if self.index else str(self.layer)

    def read(self, cache: DynamicCache) -> list[Tensor]:
        layer = cache.layers[self.layer]
        return [layer.keys, layer.values] if self.kind is KeyValue else [vars(layer)[_TABLES[self.kind]][self.index]]


def slots_of(cache: DynamicCache) -> Iterator[Slot]:
    for number, layer in enumerate(cache.layers):
        if vars(layer).get("keys") is not None:
            yield Slot(KeyValue, number)
        for kind, table in _TABLES.items():
            yield from (Slot(kind, number, n) for n, state in vars(layer).get(table, {}).items() if state is not None)


def is_hybrid(model: PreTrainedModel) -> bool:
    """Tell whether a model keeps convolution windows or recurrent states. Refuse one that keeps anything else."""
    kinds = {type(layer) for layer in DynamicCache(config=model.config).layers}.difference(_OF_ATTENTION)
    if kinds and not (all(kind.__name__ in _OF_HYBRIDS for kind in kinds) and any(map(is_a_mixer, model.modules()))):
        raise unknown_state(model)
    return bool(kinds)


def has_attention(model: PreTrainedModel) -> bool:
    layers = DynamicCache(config=model.config).layers
    return not layers or any(isinstance(layer, DynamicLayer) for layer in layers)


def unknown_state(model: PreTrainedModel) -> UnusableCheckpoint:
    return UnusableCheckpoint(
        f"{type(model).__name__} keeps other state between tokens than keys, values, and that of transformers' usual "
        "convolutions and recurrences. Write a wrapper that takes and returns that state, and pass it to export()."
    )


def cache_with(model: PreTrainedModel, slots: Sequence[Slot], tensors: Sequence[Tensor], length: int) -> DynamicCache:
    """Return a cache with these tensors, after so many tokens. No layer drops what has left its window."""
    if not is_hybrid(model):
        return cache_of(tensors)
    cache, given = DynamicCache(config=model.config), iter(tensors)
    for number, layer in enumerate(cache.layers):
        if isinstance(layer, DynamicSlidingWindowLayer):
            states = vars(layer).get("number_of_states")
            cache.layers[number] = (
                cache_utils.LinearAttentionAndFullAttentionLayer(states) if states else DynamicLayer()
            )
        elif not isinstance(layer, DynamicLayer):
            vars(layer)["get_seq_length"] = lambda: length
    for slot in slots:
        fields = vars(cache.layers[slot.layer])
        if slot.kind is KeyValue:
            fields |= {"keys": next(given), "values": next(given), "is_initialized": True}
            continue
        fields[_TABLES[slot.kind]][slot.index] = state = next(given)
        fields[f"is_{_TABLES[slot.kind]}_initialized"][slot.index] = fields["has_previous_state"][slot.index] = True
        if slot.kind is Convolution:
            fields["conv_kernel_size"][slot.index] = state.shape[2]
    return cache


def use_our_kernels(model: PreTrainedModel, cache: DynamicCache, tokens: NewTokens) -> None:
    """Ask for the kernels that can be traced. Any other update of a window would count padding, and is refused."""

    def refuse(*args: object, **kwargs: object) -> None:
        raise unknown_state(model)

    def replace(states: Tensor, layer_idx: int, state_idx: int = 0) -> Tensor:
        table = cache.layers[layer_idx].recurrent_states
        table[state_idx] = states.to(table[state_idx].dtype)
        return table[state_idx]

    vars(cache).update({TOKENS: tokens, "update_conv_state": refuse, "update_recurrent_state": replace})
