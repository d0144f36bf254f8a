"""This module undoes what a run leaves in the model: through a shared container, a global, or the old exporter."""

import contextlib
import operator
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeGuard, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from torch_onnx_q import _upstream
from torch_onnx_q._stand_in._archives import ArchiveModule, plain_attributes
from torch_onnx_q._stand_in._helpers import MOST_ITEMS, Container, containers_of
from torch_onnx_q._stand_in._namespaces import Variables, variables_of
from torch_onnx_q._tensor_tools._kinds import is_quantized_tensor, is_script
from torch_onnx_q._tensor_tools._nesting import leaves
from torch_onnx_q._text._paths import qualified

LARGEST_STATISTIC = 2**20  # A larger buffer is a weight, and not worth a copy.


@contextlib.contextmanager
def restored(model: object, assigned: list[str] | None = None) -> Iterator[None]:
    """Put back attributes, containers, buffers, training flags, and the variables that its code names.

    `assigned` then names the attributes that were given tensors, which a stand-in would not have seen.
    """
    named = model.named_modules() if isinstance(model, nn.Module) else ()
    modules = {path: module for path, module in named if not isinstance(module, LazyModuleMixin)}
    attributes = {path: dict(vars(module)) for path, module in modules.items()}
    assigned = [] if assigned is None else assigned
    tables = {id(vars(module).get("_buffers")) for module in modules.values()}
    with contextlib.ExitStack() as stack:
        for module in modules.values():
            if hasattr(module, "training"):  # TorchScript keeps it elsewhere, or has frozen it.
                stack.callback(_restore_flag, module, module.training)
            if is_script(module):
                stack.enter_context(_restored_archive(module))
            _keep_values(stack, module.buffers(recurse=False))
        # Libraries keep scales on the parameter object, and move them or repack its data on the first call.
        tensors = [t for m in modules.values() for t in (*m.parameters(recurse=False), *m.buffers(recurse=False))]
        for tensor in filter(has_own_storage, tensors):
            stack.callback(_restore_data, tensor, tensor.data)
        outside = types.SimpleNamespace()  # Its members count as helpers.
        for owner, variables in variables_of(modules.values()).items():
            stack.callback(_restore_variables, variables, before := dict(variables))
            setattr(outside, owner, types.SimpleNamespace(**before))
        # Most containers are a module's empty tables of hooks. A callback for each would take longer than a small run.
        found = containers_of([*modules.values(), *tensors, outside])
        saved = [(container, _contents(container) if container else (), is_helpers) for container, is_helpers in found]
        stack.callback(_restore_containers, saved)
        for container, contents, _ in saved:
            if 0 < len(container) <= MOST_ITEMS and id(container) not in tables:
                _keep_values(stack, contents)
        try:
            yield
        finally:
            for path, module in modules.items():
                new = (name for name, value in vars(module).items() if value is not attributes[path].get(name))
                assigned += [qualified(path, name) for name in new if _holds_tensors([vars(module)[name]])]


def _restore_variables(variables: Variables, before: dict[str, object]) -> None:
    variables.update({name: value for name, value in before.items() if variables.get(name) is not value})


def _keep_values(stack: contextlib.ExitStack, values: Iterable[object]) -> None:
    for value in values:
        if _is_small_tensor(value):
            stack.callback(_restore_values, value, value.detach().clone())
        elif is_small_array(value):
            stack.callback(_restore_array, value, value.copy())


def _is_small_tensor(value: object) -> TypeGuard[Tensor]:
    return type(value) is Tensor and has_own_storage(value) and value.numel() <= LARGEST_STATISTIC


def is_small_array(value: object) -> TypeGuard[np.ndarray]:
    return type(value) is np.ndarray and value.size <= LARGEST_STATISTIC


def unshare_arrays(program: torch.export.ExportedProgram, model: object) -> None:
    """Copy tensors that share memory with the model's arrays. Call it inside `restored`, which would reset them."""
    containers = containers_of(model.modules() if isinstance(model, nn.Module) else ())
    if not any(is_small_array(item) for container, _ in containers for item in _contents(container)):
        return
    for table in (program.constants, program.state_dict):
        for name, tensor in table.items():
            if _is_small_tensor(tensor) and not tensor.untyped_storage().resizable():
                table[name] = tensor.clone()


def _restore_array(array: np.ndarray, before: np.ndarray) -> None:
    if array.shape == before.shape and array.tobytes() != before.tobytes():
        array[...] = before


@contextlib.contextmanager
def _restored_archive(module: nn.Module) -> Iterator[None]:
    """Put back the attributes that TorchScript keeps outside Python."""
    real = cast(ArchiveModule, _upstream.script_object(module))
    attributes = plain_attributes(real)
    with contextlib.ExitStack() as stack:
        _keep_values(stack, (leaf for leaf in leaves(attributes) if not getattr(leaf, "requires_grad", False)))
        try:
            yield
        finally:
            for name, value in attributes.items():
                if not _is_unchanged(real.getattr(name), value):
                    real.setattr(name, value)


def _is_unchanged(now: object, before: object) -> bool:
    new, old = list(leaves([now])), list(leaves([before]))
    are_same = (a is b or (type(a) is type(b) and not isinstance(a, Tensor) and a == b) for a, b in zip(new, old))
    return len(new) == len(old) and all(are_same)


def _contents(container: Container) -> list[Any]:
    return [part for pair in container.items() for part in pair] if isinstance(container, dict) else list(container)


def _holds_tensors(values: list[Any]) -> bool:
    return any(isinstance(leaf, (Tensor, np.ndarray)) for leaf in leaves(values))


def _restore_containers(saved: Iterable[tuple[Container, Sequence[object], bool]]) -> None:
    for container, before, is_helpers in saved:
        if container or before:
            _restore_contents(container, before, is_helpers)


def _restore_contents(container: Container, before: Sequence[object], is_helpers: bool) -> None:
    """Put the items back. A helper, such as a logger, may change by itself, and must only keep its tensors."""
    now = _contents(container)
    if len(now) == len(before) and all(map(operator.is_, now, before)):
        return
    kept = set(map(id, before)) & set(map(id, now))
    if is_helpers and not _holds_tensors([item for item in (*before, *now) if id(item) not in kept]):
        return
    container.clear()
    if isinstance(container, dict):
        container.update(dict(zip(before[::2], before[1::2])))
    elif isinstance(container, set):
        container.update(before)
    else:
        container.extend(before)


def _restore_flag(module: nn.Module, training: bool) -> None:
    if module.training != training:
        module.training = training


def has_own_storage(tensor: Tensor) -> bool:
    is_dense = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ and tensor.layout == torch.strided
    return is_dense and not (
        nn.parameter.is_lazy(tensor) or is_quantized_tensor(tensor) or tensor.is_meta or tensor.is_nested
    )


def _restore_data(tensor: Tensor, before: Tensor) -> None:
    if (tensor.data_ptr(), tensor.dtype, tensor.shape) != (before.data_ptr(), before.dtype, before.shape):
        tensor.data = before


def _restore_values(buffer: Tensor, before: Tensor) -> None:
    """Put a buffer's values back if they differ. Bytes are compared, so that NaN equals itself."""
    if not np.array_equal(_bytes_of(before), _bytes_of(buffer)):
        buffer.data.copy_(before)


def _bytes_of(tensor: Tensor) -> np.ndarray:
    flat = tensor.detach().flatten()
    is_dense = flat.stride() == (1,) and not (flat.is_conj() or flat.is_neg())
    return (flat if is_dense else flat.new_empty(len(flat)).copy_(flat)).view(torch.uint8).cpu().numpy()
