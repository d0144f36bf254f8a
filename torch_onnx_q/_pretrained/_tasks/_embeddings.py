"""These wrappers cut a vision-language model into its three graphs, which pass a row for each token.

A row starts with the token's embedding. Whatever else a model's decoder must know of a token follows in that row, so
each model has the same inputs and outputs.
"""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import DynamicCache, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from torch_onnx_q import _ops
from torch_onnx_q._graph._fx_nodes import tensors_in
from torch_onnx_q._pretrained._tasks._decoder_calls import Caller

# Arguments of the language model.
DEEP_FEATURES, DEEP_MASK, PER_LAYER = "deepstack_visual_embeds", "visual_pos_masks", "per_layer_inputs"
SHIFTS = "position_offsets", "rope_deltas"  # Outputs of the embedding graph.
_OTHER_COUNT = "there must be one row of image_features for each image token, or none at all"
_STEPS = 3  # Columns that place a picture's token: its row, its column, and how much further than text it moves on.


@dataclasses.dataclass(frozen=True)
class Columns:
    """`Columns` say what a token's row holds."""

    hidden: int
    deep_features: int = 0  # Further embeddings, which the first layers add to the tokens of pictures.
    token_types: str = ""  # The model's argument that marks those tokens, if it needs one. A column holds the mark.
    marked: Sequence[int] = ()  # Further tokens that have the mark, in a call with pictures.
    marks_the_prompt: bool = False  # Whether all tokens of such a call have it. The model then takes 0 for them.
    adds_features: bool = False  # To the image token's embedding, and not in its place.
    boundaries: Mapping[int, Tensor] = dataclasses.field(default_factory=dict)  # Their embeddings, in such a call.
    merge: int = 0  # If positions have three axes, a token stands for a square of patches with this side.
    per_layer: Sequence[int] = ()  # The shape of a token's further embeddings, one for each layer. They come last.
    replaced: Mapping[int, int] = dataclasses.field(default_factory=dict)  # Tokens that are embedded as others.

    @property
    def width(self) -> int:
        """Return the width of the part that a picture gives."""
        return self.hidden * (1 + self.deep_features) + bool(self.token_types)


def rows_of(features: object) -> Tensor:
    """Join one tensor of features, or one for each picture, into `[tokens, width]`."""
    return torch.cat([part.flatten(0, -2) for part in tensors_in(features)])


class Vision(nn.Module):
    """This wrapper gives the rows of one picture's tokens."""

    def __init__(self, model: PreTrainedModel, names: Sequence[str], columns: Columns) -> None:
        super().__init__()
        self.model, self.names, self.columns = model, names, columns

    def forward(self, *inputs: Tensor) -> Tensor:
        given, columns = dict(zip(self.names, inputs)), self.columns
        outputs = self.model.base_model.get_image_features(**given, return_dict=True)
        deep = outputs.deepstack_features if columns.deep_features else ()
        parts = [rows_of(features) for features in (outputs.pooler_output, *deep)]
        if columns.token_types:
            parts.append(torch.ones_like(parts[0][:, :1]))
        if columns.merge:
            parts.append(_steps(given["image_grid_thw"], columns.merge, parts[0].shape[0]).to(parts[0].dtype))
        return torch.cat(parts, 1)


class PlainVision(Vision):
    """This wrapper serves a caller that counts positions itself, and passes no picture that is padded."""

    def __init__(self, model: PreTrainedModel, names: Sequence[str], columns: Columns, sizes: str) -> None:
        super().__init__(model, [*names, sizes] if sizes else names, dataclasses.replace(columns, merge=0))
        self.takes_sizes = bool(sizes)

    def forward(self, *inputs: Tensor) -> Tensor:
        if not self.takes_sizes:
            return super().forward(*inputs)
        ones = torch.ones_like(inputs[0][:, 0], dtype=torch.int64)
        return super().forward(*inputs, torch.stack([ones[:, :, 0].sum(1), ones[:, 0].sum(1)], 1))


def _steps(grid: Tensor, merge: int, count: int) -> Tensor:
    """Place the tokens of one picture. The text after it goes on beyond its longer side."""
    height, index = grid[0, 1] // merge, torch.arange(count, device=grid.device)
    width = (index[-1] + 1) // height
    return torch.stack([index // width, index % width, (index == count - 1) * torch.maximum(height, width) - 1], 1)


class Embedding(nn.Module):
    """This wrapper gives each token's row. If positions have three axes, it also says how pictures shift those."""

    def __init__(self, model: PreTrainedModel, columns: Columns) -> None:
        super().__init__()
        self.model, self.columns = model, columns

    def forward(self, input_ids: Tensor, features: Tensor | None = None) -> tuple[Tensor, ...]:
        """Without `features`, the caller puts the rows of pictures in place, and counts the positions."""
        columns, is_picture = self.columns, input_ids == self.model.config.image_token_id
        tokens = input_ids
        for token, other in columns.replaced.items():
            input_ids = input_ids.masked_fill(input_ids == token, other)
        rows = self.model.get_input_embeddings()(input_ids)
        if features is None:
            return (functional.pad(rows, (0, columns.width - columns.hidden)),)
        rows = functional.pad(rows, (0, features.shape[1] - columns.hidden))
        # Without features an image token is text, as it is to the model. It may have been generated.
        count = torch.ones_like(features[:, 0], dtype=torch.int64).sum()
        is_picture = _ops.stop_if(is_picture, (count > 0) & (count != is_picture.sum()), _OTHER_COUNT) & (count > 0)
        numbers = is_picture.flatten().cumsum(0).view_as(is_picture) * is_picture
        placed = functional.pad(features, (0, 0, 1, 0))[numbers]
        rows = rows + placed if columns.adds_features else torch.where(is_picture[..., None], placed, rows)
        parts = [_beside_pictures(rows[..., : columns.width], tokens, count > 0, columns)]
        if columns.per_layer:
            parts.append(self.model.get_decoder().get_per_layer_inputs(input_ids, None).flatten(2))
        return torch.cat(parts, 2), *(_shifts(rows[..., -_STEPS:].long()) if columns.merge else ())


def _beside_pictures(rows: Tensor, tokens: Tensor, has_pictures: Tensor, columns: Columns) -> Tensor:
    """Change the rows of those text tokens that the model treats in another way if the call has pictures."""
    for token, embedding in columns.boundaries.items():
        row = functional.pad(embedding, (0, columns.width - columns.hidden))
        rows = torch.where(((tokens == token) & has_pictures)[..., None], row, rows)
    if not (columns.marked or columns.marks_the_prompt):
        return rows
    is_marked = torch.full_like(tokens, columns.marks_the_prompt, dtype=torch.bool)
    for token in columns.marked:
        is_marked = is_marked | (tokens == token)
    marks = torch.maximum(rows[..., -1], (is_marked & has_pictures).to(rows.dtype))
    return torch.cat([rows[..., :-1], marks[..., None]], 2)


def _shifts(steps: Tensor) -> tuple[Tensor, Tensor]:
    """Return what to add to the plain position of each token, and of all later ones. Padding changes neither."""
    down, across, gains = steps.unbind(2)
    start = gains.cumsum(1) - gains
    return torch.stack([start, start + down, start + across]), gains.sum(1, keepdim=True)


class _CacheThatSeemsNew(DynamicCache):
    """Some models read their tokens' marks only while the cache is new. A file has one graph for all calls."""

    is_initialized = False


@dataclasses.dataclass(frozen=True)
class RowCaller(Caller):
    """A `RowCaller` takes the rows apart again for the model."""

    columns: Columns = Columns(0)

    def call(
        self, model: PreTrainedModel, new: Sequence[Tensor], mask: Tensor, cache: object
    ) -> CausalLMOutputWithPast:
        (rows, *positions), columns = new, self.columns
        hidden, length = columns.hidden, rows.shape[1]
        embeddings, *deep = (rows[..., n * hidden : (n + 1) * hidden] for n in range(1 + columns.deep_features))
        arguments = {"inputs_embeds": embeddings, **dict(zip(["position_ids"], positions))}
        if columns.token_types:
            marks, past = rows[..., columns.width - 1].long(), mask.shape[1] - length
            if columns.marks_the_prompt:  # A text's first call is its prompt, also without pictures.
                marks = torch.maximum(marks, (mask.sum(1) == mask.narrow(1, past, length).sum(1))[:, None].long())
            marks = functional.pad(marks, (past, 0))
            arguments[columns.token_types] = 1 - marks if columns.marks_the_prompt else marks
            cache.__class__ = _CacheThatSeemsNew
        if columns.per_layer:
            arguments[PER_LAYER] = rows[..., columns.width :].unflatten(2, columns.per_layer)
        with contextlib.ExitStack() as stack:
            if deep:  # They are zeros for text.
                more = {DEEP_MASK: torch.ones_like(rows[..., 0]).bool(), DEEP_FEATURES: list(map(rows_of, deep))}
                hook = model.get_decoder().register_forward_pre_hook
                stack.enter_context(hook(lambda _, args, kwargs: (args, kwargs | more), with_kwargs=True))
            return self._call_with(model, arguments, length, mask, cache)
