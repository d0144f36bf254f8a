"""These functions write what belongs beside a folder's graphs: the tokenizer, the configs and the other settings."""

import os
import pathlib
from operator import methodcaller

from torch import nn
from transformers import PreTrainedModel

from torch_onnx_q import _upstream
from torch_onnx_q._errors import UnusableCheckpoint, summarize
from torch_onnx_q._findings import Findings
from torch_onnx_q._pretrained._checkpoints._place import Checkpoint
from torch_onnx_q._pretrained._configs import write_configs
from torch_onnx_q._pretrained._loading import Loaded, is_a_sentence_transformer
from torch_onnx_q._pretrained._quantizing import write_recipe
from torch_onnx_q._pretrained._request import FolderRequest
from torch_onnx_q._pretrained._tokenizers import Tokenizer, save_tokenizer
from torch_onnx_q._stand_in._module_tree import shallow_copy
from torch_onnx_q._text._log import tolerated


def write_settings(
    request: FolderRequest, loaded: Loaded, folder: pathlib.Path, findings: Findings
) -> Tokenizer | None:
    """Write them, and return the tokenizer."""
    source, tokenizer, model, checkpoint = request.source, request.tokenizer, loaded.model, loaded.checkpoint
    if is_a_sentence_transformer(source):
        _save_stages(source, folder)
        tokenizer = tokenizer or getattr(source, "tokenizer", None)
    elif checkpoint.place:
        checkpoint.copy_settings(folder)
    if checkpoint.place and tokenizer is None:
        is_named = isinstance(source, (str, os.PathLike))
        tokenizer = checkpoint.tokenizer_for(model) if is_named else _tokenizer_on_disk(checkpoint, model, findings)
    if tokenizer is not None:
        save_tokenizer(tokenizer, folder)
    elif model.main_input_name == "input_ids" or model.can_generate():
        findings.note("The folder has no tokenizer. Pass tokenizer=, or save one there.")
    write_configs(model, folder)
    if loaded.recipe is not None:
        write_recipe(loaded.recipe, folder)
    return tokenizer


def _tokenizer_on_disk(checkpoint: Checkpoint, model: PreTrainedModel, findings: Findings) -> Tokenizer | None:
    """Load the tokenizer of a model in memory, if it still fits. The user has not named its place, which may change."""
    with tolerated("the tokenizer cannot be loaded", UnusableCheckpoint):
        tokenizer = checkpoint.tokenizer_for(model)
        if tokenizer is None or checkpoint.has_vocabulary_of(model):
            return tokenizer
        findings.warn(
            "The model's vocabulary has changed since it was loaded, so the tokenizer on disk is left out of the "
            "folder. Pass the changed one as tokenizer=."
        )
    return None


def _save_stages(model: nn.Sequential, folder: pathlib.Path) -> None:
    """Let the library save all but the weights of its first stage, which go to the ONNX file."""
    twin, (name, first) = shallow_copy(model), next(model.named_children())
    _upstream.own_modules(twin)[name] = stage = shallow_copy(first)
    vars(stage)["save"] = lambda path, **_: methodcaller("save_config", path)(first)
    try:
        methodcaller("save", str(folder), create_model_card=False)(twin)
    except Exception as error:
        raise UnusableCheckpoint(
            "sentence-transformers cannot save the stages after the transformer. Quantize only model[0].auto_model. "
            f"{summarize(error)}"
        ) from error
