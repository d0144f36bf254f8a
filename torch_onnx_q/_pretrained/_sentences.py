"""This module reads the stages with which sentence-transformers turns a text's states into its embedding."""

import json
import pathlib
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.modeling_utils import load_state_dict

from torch_onnx_q._errors import Unsupported

SENTENCE_EMBEDDING = "sentence_embedding"
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


def _sum(states: Tensor, weights: Tensor) -> Tensor:
    return (states * weights[..., None]).sum(1)


def _count(weights: Tensor) -> Tensor:
    return weights.sum(1, keepdim=True).clamp(min=1e-9)


def _at(states: Tensor, positions: Tensor) -> Tensor:
    return states.gather(1, positions[:, None, None].expand(-1, 1, states.shape[2]))[:, 0]


# By mode: the flag that older folders set for it, and the function of the states and the mask. The flags' order counts.
_MODES: dict[str, tuple[str, Callable[[Tensor, Tensor], Tensor]]] = {
    "cls": ("cls_token", lambda x, mask: _at(x, mask.argmax(1))),
    "max": ("max_tokens", lambda x, mask: x.masked_fill(mask[..., None] == 0, -torch.inf).amax(1)),
    "mean": ("mean_tokens", lambda x, mask: _sum(x, mask) / _count(mask)),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda x, mask: _sum(x, mask) / _count(mask).sqrt()),
    "weightedmean": ("weightedmean_tokens", lambda x, mask: _MODES["mean"][1](x, mask.cumsum(1) * mask)),
    "lasttoken": ("lasttoken", lambda x, mask: _at(x, mask.cumsum(1).argmax(1))),
}


class _Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return functional.normalize(x, dim=-1)


class SentenceStages(nn.Module):
    def __init__(self, modes: Sequence[str], later: Sequence[nn.Module]) -> None:
        super().__init__()
        self.modes, self.later = modes, nn.Sequential(*later)

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        pooled = [_MODES[mode][1](states.float(), mask.float()) for mode in self.modes]
        return self.later(torch.cat(pooled, 1)).to(states.dtype)


def kinds_of_stages(listing: str | pathlib.Path | None) -> list[tuple[str, str]]:
    """Return each stage's class and folder. A class from another library keeps its whole name."""
    if listing is None or not pathlib.Path(listing).is_file():
        return []
    stages = [(stage["type"], stage["path"]) for stage in json.loads(pathlib.Path(listing).read_bytes())]
    return [
        (kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind, path) for kind, path in stages
    ]


def pools(stages: Sequence[tuple[str, str]]) -> bool:
    return any(kind == "Pooling" for kind, _ in stages)


def read_stages(folder: pathlib.Path) -> SentenceStages | None:
    """Return the stages after the transformer, if the folder pools. `Unsupported` names one that is not known."""
    if not pools(stages := kinds_of_stages(folder / "modules.json")):
        return None
    kinds = [kind for kind, _ in stages]
    if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= _LATER.keys():
        raise Unsupported(f"its stages are {', '.join(kinds)}")
    if _settings(folder / "config_sentence_transformers.json").get("truncate_dim"):
        raise Unsupported("it truncates its embeddings")
    later = [_LATER[kind](folder / path) for kind, path in stages[2:]]
    return SentenceStages(_modes_of(_settings_of(folder / stages[1][1])), later).eval()


def _settings(file: pathlib.Path) -> dict[str, object]:
    return json.loads(file.read_bytes()) if file.is_file() else {}


def _settings_of(stage: pathlib.Path) -> dict[str, object]:
    settings = _settings(stage / "config.json")
    if {settings.get("module_input_name"), settings.get("module_output_name")} - {None, SENTENCE_EMBEDDING}:
        raise Unsupported(f"its stage '{stage.name}' works on something else than the sentence's embedding")
    return settings


def _modes_of(settings: Mapping[str, object]) -> list[str]:
    if not settings:
        raise Unsupported("the settings of its pooling are missing")
    if not settings.get("include_prompt", True):
        raise Unsupported("its pooling leaves out a prompt, whose length the file does not know")
    flagged = [mode for mode, (flag, _) in _MODES.items() if settings.get(f"pooling_mode_{flag}")]
    chosen = settings.get("pooling_mode") or flagged or "mean"
    modes = list(map(str, chosen)) if isinstance(chosen, list) else [str(chosen)]
    if not set(modes) <= _MODES.keys():
        raise Unsupported(f"it pools by {', '.join(modes)}")
    return modes


def _dense(stage: pathlib.Path) -> nn.Module:
    settings = _settings_of(stage)
    activation = str(settings.get("activation_function", "torch.nn.Tanh"))
    kind = getattr(nn, activation.rpartition(".")[2], None) if activation.startswith("torch.nn.") else None
    file = next((stage / name for name in _WEIGHTS if (stage / name).is_file()), None)
    if kind is None or file is None or settings.get("use_residual"):
        raise Unsupported(f"its stage '{stage.name}' is not a linear layer with weights and an activation of PyTorch")
    tensors = {name.removeprefix("linear."): each.float().clone() for name, each in load_state_dict(str(file)).items()}
    layer = nn.Linear(tensors["weight"].shape[1], len(tensors["weight"]), bias="bias" in tensors, device="meta")
    layer.load_state_dict(tensors, assign=True)
    return nn.Sequential(layer, kind())


def _normalize(stage: pathlib.Path) -> nn.Module:
    _settings_of(stage)
    return _Normalize()


_LATER: dict[str, Callable[[pathlib.Path], nn.Module]] = {
    "Dense": _dense,
    "Normalize": _normalize,
    "Dropout": lambda _: nn.Identity(),
}
