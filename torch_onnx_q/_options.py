"""Options are settings that travel beside `export()`, whose signature belongs to PyTorch."""

import contextlib
import contextvars
import dataclasses
import os
import pkgutil
from collections.abc import Iterator, Mapping
from typing import Any

# Each public module of `_targets` is one. They are listed and not imported, so that `--help` need not wait for torch.
_TARGET_MODULES = pkgutil.iter_modules([os.path.join(os.path.dirname(__file__), "_targets")])
TARGETS = tuple(sorted(module.name for module in _TARGET_MODULES if not module.name.startswith("_")))


@dataclasses.dataclass(frozen=True)
class Options:
    target: str = "onnx"
    exact: bool = True
    uint8_weights: bool | None = None
    source_metadata: bool = False
    expose_state: bool | None = None


_chosen: contextvars.ContextVar[Mapping[str, Any]] = contextvars.ContextVar("torch_onnx_q.options")


def validate(settings: Mapping[str, Any]) -> None:
    names = [field.name for field in dataclasses.fields(Options)]
    for name, value in settings.items():
        if name not in names:
            raise TypeError(f"Unknown option {name!r}. The options are: {', '.join(names)}.")
        if name == "target" and value not in TARGETS:
            raise ValueError(f"Unknown target {value!r}. The targets are: {', '.join(map(repr, TARGETS))}.")
        if name != "target" and not isinstance(value, bool) and value is not getattr(Options, name):
            raise ValueError(f"Option {name!r} must be True or False, not {value!r}.")


def options(**settings: str | bool | None) -> contextlib.AbstractContextManager[None]:
    """Apply settings to the exports inside a `with` block. Blocks nest, and each thread has its own.

    Args:
        target: "onnx" (standard operators only, the default), "onnxruntime", "web", "openvino", "qnn" or "tensorrt".
        exact: False allows faster forms that round activations another way.
        uint8_weights: Store weights as uint8, so that x86 CPUs without VNNI cannot saturate. The default, None,
            lets the file choose as it loads. False stores int8 and leaves that choice out.
        source_metadata: Keep stack traces, with their local paths and source lines, in the file.
        expose_state: True makes each tensor that keeps changing between calls an input and an output. False freezes
            it at its present value. The default, None, refuses a model that has such state.
    """
    validate(settings)
    return _choose({**_chosen.get({}), **settings})


def defaults(settings: Mapping[str, Any]) -> contextlib.AbstractContextManager[None]:
    """Apply settings as `options` does, but let an enclosing block win."""
    return _choose({**settings, **_chosen.get({})})


@contextlib.contextmanager
def _choose(settings: Mapping[str, Any]) -> Iterator[None]:
    token = _chosen.set(settings)
    try:
        yield
    finally:
        _chosen.reset(token)


def current() -> Options:
    return Options(**_chosen.get({}))
