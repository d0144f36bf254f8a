"""This package loads a checkpoint with its own codes, whichever kind it is."""

import os

from torch_onnx_q._errors import UnusableCheckpoint
from torch_onnx_q._pretrained._checkpoints._adapter import ADAPTER_CONFIG, Adapter
from torch_onnx_q._pretrained._checkpoints._folder import Folder
from torch_onnx_q._pretrained._checkpoints._place import Checkpoint
from torch_onnx_q._pretrained._requirements import require
from torch_onnx_q._text._paths import GGUF, HUB


def open_checkpoint(source: str, trust_remote_code: bool) -> Checkpoint:
    """Return the checkpoint in a folder, in a GGUF file, or under a name on the Hub. It is not loaded yet."""
    name, is_on_hub = source.removeprefix(HUB), source.startswith(HUB)
    if name.lower().endswith(GGUF) and not os.path.isdir(source):
        require("gguf", "'torch_onnx_q[gguf]'", f"'{source}'")
        from torch_onnx_q._pretrained._checkpoints._gguf import GgufFile

        return GgufFile.named(name, is_on_hub)
    if not is_on_hub and not os.path.isdir(source):
        raise UnusableCheckpoint(f"'{source}' is not a folder. For a model on the Hub, write {HUB}organisation/name.")
    folder = Folder(name, is_on_hub, trust_remote_code)
    if folder.file(ADAPTER_CONFIG):
        return Adapter(name, is_on_hub, trust_remote_code)
    if not is_on_hub and not folder.file("config.json"):
        raise UnusableCheckpoint(
            f"'{source}' has no config.json. Give the folder that save_pretrained() wrote, or a {GGUF} file."
        )
    return folder
