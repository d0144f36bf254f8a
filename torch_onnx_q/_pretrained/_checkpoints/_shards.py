"""These functions find a checkpoint's safetensors files, and map their tensors into memory."""

import safetensors
from torch import Tensor

from torch_onnx_q._errors import UnusableCheckpoint, summarize
from torch_onnx_q._pretrained._checkpoints._place import Checkpoint

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


def stored_tensors(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Return the tensors of all shards, or none if the weights are in another kind of file. None is read yet."""
    if checkpoint.file(_SINGLE):
        return tensors_of(checkpoint, _SINGLE)
    shards = (checkpoint.json(_INDEX) or {}).get("weight_map", {}).values()
    return {name: tensor for shard in sorted(set(shards)) for name, tensor in tensors_of(checkpoint, shard).items()}


def tensors_of(checkpoint: Checkpoint, shard: str) -> dict[str, Tensor]:
    if (file := checkpoint.file(shard)) is None:
        raise UnusableCheckpoint(f"'{checkpoint.place}' lacks its file '{shard}'. Download or copy it again.")
    try:
        with safetensors.safe_open(file, "pt") as tensors:
            return {name: tensors.get_tensor(name) for name in list(tensors.keys())}
    except safetensors.SafetensorError as error:
        raise UnusableCheckpoint(
            f"The file '{shard}' of '{checkpoint.place}' is cut short or damaged. Download or copy it again. "
            f"{summarize(error)}"
        ) from error
