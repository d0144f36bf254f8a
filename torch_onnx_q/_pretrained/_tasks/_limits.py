"""This module finds the calls that a decoder's file would get wrong, and makes it stop on them.

A row of a padded batch must give what it gives alone. Many models count padding in their positions or their windows.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig, PreTrainedModel

from torch_onnx_q import _ops
from torch_onnx_q._ops._transformer import GAP_IN_A_WINDOW, MASK_OF_ANOTHER_WIDTH
from torch_onnx_q._pretrained._configs import length_of_long_rope
from torch_onnx_q._pretrained._tasks._examples import random_tokens
from torch_onnx_q._tensor_tools._measures import sqnr, to_array

_PADDING_FIRST = "this model counts padding in its positions, so none may come before a token"
_GAP = "this model counts padding between tokens, so pad on the left"
_PAST_THE_SWITCH = (
    "the rotary embedding changes beyond {} tokens, so run a text that grows past that again with an empty cache, "
    "and apart from shorter ones"
)
_TOKENS, _PADDING = 4, 12  # Of the probe.
_SAME, SAME_IF_NOISY, _MARGIN = 80, 20, 12  # dB


@dataclasses.dataclass(frozen=True)
class Limits:
    takes_padding_first: bool = True
    takes_gaps: bool = True
    window: int | None = None  # Once the text is longer, it counts padding between tokens.
    switch: int | None = None  # The length beyond which all positions get other rotary tables.
    checks_width: bool = False

    def checked(self, tokens: Tensor, mask: Tensor, past: Sequence[Tensor]) -> Tensor:
        """Return the tokens, behind a check of each limit."""
        for is_violated, message in self._violations(tokens, mask, past):
            tokens = _ops.stop_if(tokens, is_violated.any(), message)
        return tokens

    def _violations(self, tokens: Tensor, mask: Tensor, past: Sequence[Tensor]) -> Iterator[tuple[Tensor, str]]:
        """Yield the condition and the message of each check. Those that fused attention does without come first."""
        if self.checks_width and past:
            rows = mask, tokens if tokens.dim() == 2 else tokens[..., 0], past[0][..., 0][:, 0]
            width, new, earlier = (torch.ones_like(each, dtype=torch.int64).sum(1) for each in rows)
            yield width != new + earlier, MASK_OF_ANOTHER_WIDTH
        is_token = (mask != 0).long()
        counts, slots = is_token.cumsum(1), torch.ones_like(is_token).cumsum(1)
        first = (counts == 0).long().sum(1, keepdim=True)
        follows_a_gap = (is_token == 1) & (slots - first != counts)
        if self.takes_gaps and self.window is not None:
            yield follows_a_gap & (slots - first > self.window), GAP_IN_A_WINDOW
        if not self.takes_padding_first:
            yield (is_token == 1) & (slots != counts), _PADDING_FIRST
        elif not self.takes_gaps:
            yield follows_a_gap, _GAP
        if self.switch is not None:
            lengths = is_token.sum(1)
            earlier = lengths - is_token.narrow(1, mask.shape[1] - tokens.shape[1], tokens.shape[1]).sum(1)
            is_mixed = (lengths <= self.switch) | ((earlier > 0) & (earlier <= self.switch))
            yield is_mixed & (lengths > self.switch).any(), _PAST_THE_SWITCH.format(self.switch)

    def sentences(self, is_fused: bool) -> list[str]:
        """Say where the file stops."""
        has_window = self.takes_gaps and self.window is not None and not is_fused
        causes = [
            _PADDING_FIRST * (not self.takes_padding_first),
            _GAP * (self.takes_padding_first and not self.takes_gaps),
            GAP_IN_A_WINDOW * has_window,
            _PAST_THE_SWITCH.format(self.switch) * (self.switch is not None),
        ]
        return [f"The file stops with an error where it would be wrong: {cause}." for cause in causes if cause]


def _window_of(config: PreTrainedConfig, context_length: int) -> int | None:
    windows = [
        layer.sliding_window for layer in DynamicCache(config=config).layers if getattr(layer, "is_sliding", False)
    ]
    if "local" in getattr(config, "attention_layers", ()):  # GPT-Neo's cache does not know of its window.
        windows.append(config.window_size)
    return min((window for window in windows if window < context_length), default=None)


def limits_of(model: PreTrainedModel, run: Callable[[Tensor, Tensor], Sequence[Tensor]], longest: int) -> Limits:
    """Find a model's limits by running one text with padding after it, before it, and before its last token.

    `run` takes tokens and their mask, and gives the logits of each row's last token and the cache.
    """
    config = model.config.get_text_config(decoder=True)
    window, switch = _window_of(config, longest), length_of_long_rope(config)
    padding = min(_PADDING, longest - _TOKENS)
    mask = torch.zeros(3, _TOKENS + padding, dtype=torch.int64, device=model.device)
    # A window is checked by its length, so the gap stays inside it.
    gap = padding if window is None else max(min(padding, window - _TOKENS), 0)
    mask[0, :_TOKENS] = mask[1, padding:] = mask[2, : _TOKENS - 1] = mask[2, _TOKENS - 1 + gap] = 1
    tokens = torch.zeros_like(mask).masked_scatter(mask.bool(), random_tokens(model, _TOKENS).repeat(3))
    logits, *cache = run(tokens, mask)
    # Early layers show a fault before rounding errors have grown.
    rows = [[keys[row][:, mask[row].bool()] for keys in cache[:4]] for row in range(3)]
    rows = [[logits[row], *each] if len(cache) < 4 else each for row, each in enumerate(rows)]
    first, between = (min(map(sqnr, map(to_array, rows[0]), map(to_array, other))) for other in rows[1:])
    return Limits(first >= SAME_IF_NOISY, between >= min(first - _MARGIN, _SAME), window, switch)
