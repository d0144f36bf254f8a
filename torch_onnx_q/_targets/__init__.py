"""Each target is one module that owns its passes, its rules and how to open its files."""

import importlib

from torch_onnx_q._targets._target import Capabilities, Driver, Host, Target


def load(name: str) -> Target:
    """Return the target of a name in `_options.TARGETS`."""
    return importlib.import_module(f"{__name__}.{name}").TARGET


def driver_for(provider: str) -> Driver:
    """Return the driver for one of ONNX Runtime's providers."""
    from torch_onnx_q._targets.onnxruntime import _providers

    return _providers.driver_for(provider)
