"""This file holds all that an export patches globally. Each patch is undone as its block ends.

The export lock keeps two exports apart. `patch()` is the user's own wish, and has its own file.
"""

import contextlib
import functools
import inspect
import logging
import threading
import types
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import TypeVar, cast

import torch
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from torch_onnx_q import _upstream
from torch_onnx_q._graph._source_lines import is_users

Patch = contextlib.AbstractContextManager[None]
Namespace = dict[str, object]
Container = TypeVar("Container")
AutogradFunction = type[torch.autograd.Function]

_NOISY_LOGGERS = (
    "torch.fx.experimental.symbolic_shapes",
    "torch.onnx._internal.exporter._registration",
    "torch.onnx._internal.exporter._schemas",
)
_NOISY_WARNINGS = (
    r".*isinstance\(treespec, LeafSpec\)",
    r".*torch\.quantize_per_tensor, torch\.quantize_per_channel",
    r"Unable to find the path of the module",
    r"TypedStorage is deprecated",
)


@contextlib.contextmanager
def switched(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute for a block. Other files use this on our own objects only."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def _errors_only(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR


@contextlib.contextmanager
def without_noise() -> Iterator[None]:
    """Silence those of PyTorch's warnings and log lines that the user can do nothing about."""
    with warnings.catch_warnings(), contextlib.ExitStack() as stack:
        for message in _NOISY_WARNINGS:
            warnings.filterwarnings("ignore", message)
        for logger in map(logging.getLogger, _NOISY_LOGGERS):
            if _errors_only not in logger.filters:
                logger.addFilter(_errors_only)
                stack.callback(logger.removeFilter, _errors_only)
        yield


def in_onnx_export(value: bool = True) -> Patch:
    """Make `torch.onnx.is_in_onnx_export()` true. Upstream's decorator would not survive nesting."""
    return switched(_upstream.flags, "_is_onnx_exporting", value)


@contextlib.contextmanager
def as_if_not_exporting() -> Iterator[None]:
    """Hide the export from a toolkit, which would skip or replace its arithmetic."""
    with in_onnx_export(False), as_if_not_traced():
        yield


@contextlib.contextmanager
def as_if_not_traced() -> Iterator[None]:
    """Make `torch.compiler.is_compiling()` and `is_exporting()` false."""
    with contextlib.ExitStack() as stack:
        for state in ("exporting", "compiling"):
            if hasattr(torch.compiler, f"_is_{state}_flag"):
                stack.enter_context(switched(torch.compiler, f"_is_{state}_flag", False))
            else:  # torch 2.16 keeps it in C++.
                stack.enter_context(switched(torch.compiler, f"is_{state}", lambda: False))
        yield


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """Make functions under `torch.compile` run as they are written."""
    with torch.compiler.set_stance("force_eager"), _upstream.dynamo_config.patch(error_on_nested_fx_trace=False):
        yield


def under_engine(engine: str) -> Patch:
    return switched(torch.backends.quantized, "engine", engine)


def size_1_stays_dynamic(is_so: bool = True) -> Patch:
    """Keep PyTorch from taking a dynamic axis for 1 because the example's size is 1."""
    return _upstream.shape_config.patch(backed_size_oblivious=is_so)


def without_stack_traces() -> Patch:
    return switched(torch.fx.config, "do_not_emit_stack_traces", True)


@contextlib.contextmanager
def less_bookkeeping() -> Iterator[None]:
    """Skip the Python code of each graph, and the memory format of each node, which takes symbolic proofs."""
    without_format = functools.partial(_upstream.tensor_metadata, include_contiguity=False)
    with _upstream.lazy_graph_code(True), switched(proxy_tensor, "_extract_tensor_metadata", without_format):
        yield


def evaluating_sizes_by(evaluate: Callable[..., object]) -> Patch:
    """Replace the method through which each symbolic size becomes a Python value."""
    return switched(ShapeEnv, "evaluate_sym_node", evaluate)


def hearing_sizes_as_text(hear: Callable[[types.FrameType, torch.SymInt], None]) -> Patch:
    """Tell `hear` of each size that the user's own code turns into text in this thread."""
    as_text, thread = torch.SymInt.__repr__, threading.get_ident()

    def heard(size: torch.SymInt) -> str:
        frame = cast(types.FrameType, inspect.currentframe()).f_back
        if threading.get_ident() == thread and frame is not None and is_users(frame.f_code.co_filename):
            hear(frame, size)
        return as_text(size)

    return switched(torch.SymInt, "__repr__", heard)


@contextlib.contextmanager
def shadowing_builtins(stand_ins: Iterable[tuple[Namespace, Namespace]]) -> Iterator[None]:
    """Add names to the globals of the user's modules. Other threads see no difference in results."""
    with contextlib.ExitStack() as stack:
        for namespace, added in stand_ins:
            for name in added.keys() - namespace.keys():
                namespace[name] = added[name]
                stack.callback(namespace.pop, name)
        yield


@contextlib.contextmanager
def with_forwards(forwards: Mapping[AutogradFunction, Callable[..., object]]) -> Iterator[None]:
    """Give these classes another `forward`. No mode sees their `apply`, and callers may hold that already."""
    with contextlib.ExitStack() as stack:
        for function, forward in forwards.items():
            if "forward" in vars(function):
                stack.callback(setattr, function, "forward", vars(function)["forward"])
            else:
                stack.callback(delattr, function, "forward")
            function.forward = staticmethod(forward)  # type: ignore[method-assign]
        yield


@contextlib.contextmanager
def as_a_list(
    kind: type[Container], parts_of: Callable[[Container], Sequence[object]], make: Callable[..., Container]
) -> Iterator[None]:
    """Register a class with PyTorch as a list of its parts. A user's own entry for it stays."""
    pytree = _upstream.pytree
    with contextlib.ExitStack() as stack:
        if kind not in pytree.SUPPORTED_NODES:
            pytree.register_pytree_node(
                kind,
                lambda whole: (parts_of(whole), None),
                lambda parts, _: make(parts),
                serialized_type_name=f"{kind.__module__}.{kind.__name__}",
                flatten_with_keys_fn=lambda whole: (
                    [(pytree.SequenceKey(number), part) for number, part in enumerate(parts_of(whole))],
                    None,
                ),
            )
            stack.callback(_upstream.deregister_container, kind)
        yield


def filtering_conversions(loader: types.ModuleType, is_kept: Callable[[torch.nn.Module, object], bool]) -> Patch:
    """Make transformers' loader skip some of the steps by which it converts a checkpoint's tensors for a model."""
    conversions = loader.get_model_conversion_mapping

    def kept(model: torch.nn.Module, *args: object, **kwargs: object) -> list[object]:
        return [each for each in conversions(model, *args, **kwargs) if is_kept(model, each)]

    return switched(loader, "get_model_conversion_mapping", kept)


@contextlib.contextmanager
def masks_without_vmap(makers: MutableMapping[str, Callable[..., object]]) -> Iterator[None]:
    """Make transformers broadcast the rule of each attention mask, as it does a plain one. No trace enters vmap."""

    def broadcast(make: Callable[..., object], **arguments: object) -> object:
        return make(**arguments | {"use_vmap": False})

    def restore(name: str, make: Callable[..., object]) -> None:
        del makers[name]  # That uncovers the registered one, unless the user had covered it too.
        if makers[name] is not make:
            makers[name] = make

    with contextlib.ExitStack() as stack:
        for name in ("sdpa", "eager"):
            stack.callback(restore, name, makers[name])
            makers[name] = functools.partial(broadcast, makers[name])
        yield
