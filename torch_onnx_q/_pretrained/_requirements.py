"""`require` names a library that is missing, with the command that installs it."""

import importlib.util
import itertools

from torch_onnx_q._errors import UnusableCheckpoint
from torch_onnx_q._text._paths import qualified


def require(module: str, packages: str, user: str) -> None:
    levels = itertools.accumulate(module.split("."), qualified)  # Looking for a submodule imports its parent.
    if not all(map(importlib.util.find_spec, levels)):
        raise UnusableCheckpoint(f"{user} needs {module}, which is not installed. Run: pip install {packages}")
