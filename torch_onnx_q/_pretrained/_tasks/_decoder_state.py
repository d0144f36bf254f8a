"""This module turns a decoder's cache into plain tensors and back. A prompt shows which tensors there are."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel, cache_utils
from transformers.cache_utils import DynamicLayer

from torch_onnx_q._arguments._graph_spec import Compressed, Convolution, KeyValue, LayerState, OpenGroup, Recurrent
from torch_onnx_q._errors import UnusableCheckpoint
from torch_onnx_q._sources._mixers import TOKENS, NewTokens

# Each known kind of cache layer, by the kind that holds the same and drops nothing that has left a window.
_WHOLE = {
    "DynamicLayer": "DynamicLayer",
    "DynamicSlidingWindowLayer": "DynamicLayer",
    "DynamicCompressedLayer": "DynamicCompressedLayer",
    "DynamicSlidingWindowCompressedLayer": "DynamicCompressedLayer",
    "LinearAttentionLayer": "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer": "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer": "LinearAttentionAndFullAttentionLayer",
    "DummyLayer": "DummyLayer",
}
_TABLES: dict[type[LayerState], str] = {
    Convolution: "conv_states",
    Recurrent: "recurrent_states",
    Compressed: "compressed_states",
    OpenGroup: "compression_tails",
}


@dataclasses.dataclass(frozen=True)
class Slot:
    """A `Slot` is the place of one state in a cache."""

    kind: type[LayerState]
    layer: int
    index: int | str = 0  # Among the layer's states of this kind.
    # If it is a window of tokens, the one that fills it before a prompt. A file holds their distance from that one.
    filler: int | None = None

    @property
    def scope(self) -> str:
        return f"{self.layer}.{self.index}" if self.index else str(self.layer)

    def read(self, cache: DynamicCache) -> list[Tensor]:
        layer = cache.layers[self.layer]
        if self.kind is KeyValue:
            return [layer.keys, layer.values]
        state = vars(layer)[_TABLES[self.kind]][self.index]
        return [state if self.filler is None else (state - self.filler).float()]


def slots_of(model: PreTrainedModel, cache: DynamicCache) -> Iterator[Slot]:
    for number, layer in enumerate(cache.layers):
        if vars(layer).get("keys") is not None:
            yield Slot(KeyValue, number)
        for kind, table in _TABLES.items():
            for index, state in vars(layer).get(table, {}).items():
                if state is not None:
                    yield Slot(kind, number, index, None if state.is_floating_point() else _end_token(model))


def _end_token(model: PreTrainedModel) -> int:
    ends = model.config.get_text_config(decoder=True).eos_token_id
    return ends[0] if isinstance(ends, list) else ends


def has_attention(model: PreTrainedModel) -> bool:
    layers = DynamicCache(config=model.config).layers
    return not layers or any(isinstance(layer, DynamicLayer) for layer in layers)


def unknown_state(model: PreTrainedModel) -> UnusableCheckpoint:
    return UnusableCheckpoint(
        f"{type(model).__name__} keeps its state between tokens elsewhere than in transformers' usual cache. "
        "Write a wrapper that takes and returns that state, and pass it to export()."
    )


def cache_with(model: PreTrainedModel, slots: Sequence[Slot], tensors: Sequence[Tensor], length: int) -> DynamicCache:
    """Return a cache with these tensors, after so many tokens. No layer drops what has left its window."""
    cache, given = empty_cache(model, slots), iter(tensors)
    set_length(cache, length)
    for slot in slots:
        fields = vars(cache.layers[slot.layer])
        if slot.kind is KeyValue:
            fields |= {"keys": next(given), "values": next(given), "is_initialized": True}
            continue
        state = next(given) if slot.filler is None else next(given).long() + slot.filler
        fields[_TABLES[slot.kind]][slot.index] = state
        if slot.kind in (Convolution, Recurrent):
            fields[f"is_{_TABLES[slot.kind]}_initialized"][slot.index] = fields["has_previous_state"][slot.index] = True
        if slot.kind is Convolution:
            fields["conv_kernel_size"][slot.index] = state.shape[-1]
        if slot.kind is Compressed:
            fields["update_compressed_states"] = functools.partial(_with_new_groups, cache.layers[slot.layer])
    return cache


def set_length(cache: DynamicCache, length: int) -> None:
    """Tell the layers without keys how many tokens have passed. A mask may ask any layer."""
    for layer in cache.layers:
        if not isinstance(layer, DynamicLayer):
            vars(layer)["get_seq_length"] = lambda: length


def empty_cache(model: PreTrainedModel, slots: Sequence[Slot]) -> DynamicCache:
    """Return the layers that the config asks for. A model that loops over its layers adds more in its first call."""
    cache = DynamicCache(config=model.config)
    kinds = [_WHOLE.get(type(layer).__name__) for layer in cache.layers]
    if None in kinds:
        raise unknown_state(model)
    for number, kind in enumerate(kinds):
        if type(layer := cache.layers[number]).__name__ != kind:
            settings = {name: value for name, value in vars(layer).items() if name == "number_of_states"}
            cache.layers[number] = getattr(cache_utils, str(kind))(**settings)
    if slots and all(slot.kind is KeyValue for slot in slots):
        cache.layers[:] = [DynamicLayer() for _ in range(slots[-1].layer + 1)]
    return cache


def _with_new_groups(
    layer: DynamicLayer,
    groups: Tensor,
    counts: Tensor,
    length: int,
    size: int,
    name: str,
    tail: Tensor | None,
    *_: object,
) -> Tensor:
    """Put the groups of `length` new tokens after each row's whole ones. transformers does it by a branch on sizes.

    `counts` starts with 0, and then has the number of tokens up to each column of the mask.
    """
    states, tails = (vars(layer)[_TABLES[kind]] for kind in (Compressed, OpenGroup))
    earlier, whole = states[name], counts.narrow(1, counts.shape[1] - length - 1, 1) // size
    places = torch.arange((counts.shape[1] + size - 2) // size, device=groups.device)
    new = earlier.shape[1] + (places - whole).clamp(max=groups.shape[1] - 1)
    sources = torch.where(places < whole, places, new)[..., None].expand(-1, -1, groups.shape[2])
    states[name] = torch.cat([earlier, groups], 1).gather(1, sources)
    if tail is not None:
        tails[name] = tail
    return states[name]


def use_our_kernels(cache: DynamicCache, tokens: NewTokens, on_own_window: Callable[[], object]) -> None:
    """Ask for the kernels that can be traced. A window that the model slides itself counts padding between tokens."""

    def slide(x: Tensor, layer_idx: int, state_idx: int = 0, **_: object) -> Tensor:
        on_own_window()
        table = cache.layers[layer_idx].conv_states
        joined, kept = torch.cat([table[state_idx], x.to(table[state_idx].dtype)], -1), table[state_idx].shape[-1]
        last = tokens.mask.cumsum(1).argmax(1) + tokens.mask.amax(1)  # Padding at the end stays out of the window.
        places = (last[:, None] + torch.arange(kept, device=x.device)).view(-1, *[1] * (x.dim() - 2), kept)
        table[state_idx] = joined.gather(-1, places.expand(table[state_idx].shape))
        return joined

    def replace(states: Tensor, layer_idx: int, state_idx: int = 0) -> Tensor:
        table = cache.layers[layer_idx].recurrent_states
        table[state_idx] = states.to(table[state_idx].dtype)
        return table[state_idx]

    vars(cache).update({TOKENS: tokens, "update_conv_state": slide, "update_recurrent_state": replace})
