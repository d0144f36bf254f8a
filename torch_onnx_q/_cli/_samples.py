"""These functions make example inputs from `--input` and `--inputs`."""

import pathlib
import pickle
import re
import zipfile
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import safetensors.torch
import torch

from torch_onnx_q._arguments import _dynamic_shapes, _signatures
from torch_onnx_q._cli._failure import Failure
from torch_onnx_q._cli._files import read_start, refuse_if_packed
from torch_onnx_q._cli._input_spec import InputSpec
from torch_onnx_q._errors import summarize

Named = list[tuple[str | None, Any]]
_FORMATS = ".npz, .npy, .safetensors or .pt"
_NUMBERS: dict[str, type] = {"int": int, "float": float, "bool": bool}


def _random(spec: InputSpec, generator: torch.Generator) -> torch.Tensor | float:
    if spec.number is not None:
        return spec.number
    dtype = getattr(torch, spec.dtype or "float32")
    try:
        if dtype.is_floating_point:
            return torch.randn(spec.shape, generator=generator).to(dtype)
        return torch.ones(spec.shape, dtype=dtype)  # The one value that is a valid token, length and mask alike.
    except RuntimeError:
        raise Failure(f"--input: there is no memory for the shape {list(spec.shape)}. Give a smaller one.") from None


def _number_types(model: object) -> dict[str, type]:
    """Return the type of each parameter that takes a plain number, by its annotation or its default."""
    kinds = {}
    for name, parameter in _signatures.signature_of(model).parameters.items():
        annotation = getattr(parameter.annotation, "__name__", str(parameter.annotation))
        if kind := _NUMBERS.get(annotation) or _NUMBERS.get(type(parameter.default).__name__):
            kinds[name] = kind
    return kinds


def _with_numbers(model: object, spec: InputSpec, position: int) -> InputSpec:
    """Read `rate=16000` as a number if it names a parameter, and no parameter is left for an axis of that name."""
    label, parameters = spec.axis_names.get(0), _signatures.signature_of(model).parameters
    is_parameter = label in _number_types(model) or label in list(parameters)[1:]
    is_bare = spec.name is None and spec.dtype is None and len(spec.shape) == 1
    wanted = next(iter(list(parameters)[position:]), None)
    if is_bare and label and not is_parameter and wanted in _number_types(model):
        raise Failure(f"--input: the model has no input named '{label}'. Did you mean {wanted}={spec.shape[0]}?")
    return InputSpec(label, (), {}, None, spec.shape[0]) if is_bare and is_parameter else spec


def _as_numbers(model: object, sample: Named) -> Named:
    """Unwrap the numbers that the model takes, which NumPy and safetensors store as arrays."""
    kinds, parameters = _number_types(model), list(_signatures.signature_of(model).parameters)
    result = []
    for position, (name, value) in enumerate(sample):
        kind = kinds.get(name if name in parameters else parameters[position] if position < len(parameters) else "")
        is_one = isinstance(value, torch.Tensor) and value.numel() == 1
        number = value.item() if kind and is_one else value
        result.append(
            (name, kind(number) if kind and isinstance(number, (int, float)) and kind(number) == number else number)
        )
    return result


def _read(path: pathlib.Path, allow_pickle: bool) -> list[Named]:
    start = read_start(path)
    members = zipfile.ZipFile(path).namelist() if start.startswith(b"PK") else []
    is_npz = bool(members) and all(name.endswith(".npy") for name in members)
    is_safetensors = start[8:9] == b"{" and not members
    is_pickle = start.startswith(b"\x80") or any(name.endswith("data.pkl") for name in members)
    if not (is_npz or is_safetensors or is_pickle or start.startswith(b"\x93NUMPY")):
        refuse_if_packed(path, start)
        raise Failure(f"{path}: this is no file of tensors. Save the samples as {_FORMATS}.")
    try:
        if is_safetensors:
            return [_named(safetensors.torch.load_file(path))]
        if start.startswith(b"\x93NUMPY"):
            return [[(None, _tensor(np.load(path, allow_pickle=allow_pickle)))]]
        if is_npz:
            with np.load(path, allow_pickle=allow_pickle) as arrays:
                # NumPy writes the arrays that were given by position after the named ones.
                positional = sorted((n for n in arrays if re.fullmatch(r"arr_\d+", n)), key=lambda n: int(n[4:]))
                named = [(name, _tensor(arrays[name])) for name in arrays if name not in positional]
                return [[*((None, _tensor(arrays[name])) for name in positional), *named]]
        content = torch.load(path, map_location="cpu", weights_only=not allow_pickle)
    except Exception as error:
        # NumPy has no error of its own for an array of objects.
        needs_pickle = not allow_pickle and (isinstance(error, pickle.UnpicklingError) or "allow_pickle" in str(error))
        if needs_pickle:
            raise Failure(
                f"{path}: it cannot be read as samples, because it holds other objects than tensors and numbers. "
                "If you trust it, add --allow-pickle."
            ) from None
        raise Failure(
            f"{path}: it cannot be read as samples ({summarize(error)[:120]}). Save them again, as {_FORMATS}."
        ) from None
    several = isinstance(content, list) and content and all(isinstance(item, (tuple, Mapping)) for item in content)
    return [_named(sample) for sample in (content if several else [content])]


def _tensor(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))


def _named(sample: object) -> Named:
    if isinstance(sample, Mapping):
        return list(sample.items())
    return [(None, value) for value in (sample if isinstance(sample, (list, tuple)) else [sample])]


def _in_model_order(model: object, named: Named) -> Named:
    parameters = list(_signatures.signature_of(model).parameters)
    known = all(name in parameters for name, _ in named)
    return sorted(named, key=lambda item: parameters.index(str(item[0]))) if known else named


def _misplaced(model: object, named: Named) -> str | None:
    """Return a parameter's name that is at the wrong position, where an unknown name makes inputs go by position."""
    parameters = list(_signatures.signature_of(model).parameters)
    if all(name in parameters for name, _ in named):
        return None
    return next((name for n, (name, _) in enumerate(named) if name in parameters and parameters.index(name) != n), None)


def _matched(file: str, model: object, sample: Named, specs: Sequence[InputSpec]) -> Named:
    """Put a sample in the model's order. Its order in the file counts only where it cannot swap two inputs."""
    parameters = _signatures.signature_of(model).parameters
    names, given = [name for name, _ in sample], [spec.name for spec in specs]
    if len(sample) < 2 or all(name is None for name in names) or all(name in parameters for name in names):
        return _in_model_order(model, sample)
    if set(names) == set(given) and len(names) == len(given):
        return sorted(sample, key=lambda item: given.index(item[0]))
    unknown = [name for name in names if name not in parameters]
    if (
        _misplaced(model, sample) is None
        and (len(unknown) == 1 or set(unknown) == {None})
        and len(names) == len(parameters)
    ):
        return sample  # The others leave one place for it.
    raise Failure(
        f"{file}: the model has no input named {', '.join(repr(name) for name in unknown)}. Name the samples after its "
        f"inputs ({', '.join(parameters)}), or list their names in the model's order with --input."
    )


def _as_call(model: object, named: Named) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return `(args, kwargs)`. Inputs go by position, except that names of the model's parameters may skip some."""
    parameters = list(_signatures.signature_of(model).parameters)
    if not all(name in parameters for name, _ in named):
        return tuple(value for _, value in named), {}
    leading = next((index for index, (name, _) in enumerate(named) if name != parameters[index]), len(named))
    return tuple(value for _, value in named[:leading]), dict(named[leading:])  # type: ignore[arg-type]


def examples(
    source: str, model: object, specs: Sequence[InputSpec], file: str | None, allow_pickle: bool
) -> tuple[list[Any], list[str], dict[str, Any]]:
    """Return the `(args, kwargs)` samples, the input names, and `dynamic_axes`."""
    if isinstance(model, torch.export.ExportedProgram) and not specs and file is None:
        return [_dynamic_shapes.example_inputs(model)], [], {}
    runnable = _signatures.runnable(model)
    generator = torch.Generator().manual_seed(0)
    specs = [_with_numbers(runnable, spec, position) for position, spec in enumerate(specs)]
    described = _in_model_order(runnable, [(spec.name, spec) for spec in specs])
    if (moved := _misplaced(runnable, described)) is not None:
        raise Failure(
            f"--input '{moved}' is not at the place of the model's input of that name. Give them in its order."
        )
    if file is not None:
        samples = [_matched(file, runnable, sample, specs) for sample in _read(pathlib.Path(file), allow_pickle)]
        samples = [_as_numbers(runnable, sample) for sample in samples]
        described = _beside(file, samples[0], described)
        samples = [_typed(sample, [spec for _, spec in described]) for sample in samples]
    elif specs or not any(p.default is p.empty for p in _signatures.signature_of(runnable).parameters.values()):
        samples = [_as_numbers(runnable, [(name, _random(spec, generator)) for name, spec in described])]
    else:
        raise Failure(f"{source}: it has no example inputs. Add --input x:1,3,224,224 or --inputs samples.npz.")
    calls = [_as_call(runnable, sample) for sample in samples]
    if not all(isinstance(value, (torch.Tensor, int, float)) for _, value in samples[0]):
        return calls, [], {}
    parameters = list(_signatures.signature_of(runnable).parameters)
    names, axes = [], {}
    for n, (own_name, value) in enumerate(samples[0]):
        label, spec = described[n] if described else (None, None)
        if isinstance(value, torch.Tensor):
            names.append(label or own_name or (parameters[n] if len(parameters) >= len(samples[0]) else f"input_{n}"))
            axes.update({names[-1]: spec.axis_names} if spec and spec.axis_names else {})
    return calls, names, axes


def _beside(file: str, sample: Named, described: Named) -> Named:
    """Return one description for each input of the sample, or none. The user need not describe a number."""
    tensors = sum(not isinstance(value, (int, float)) for _, value in sample)
    if len(described) in (0, len(sample)):
        return described
    if len(described) != tensors:
        raise Failure(
            f"{file}: it has {tensors} tensors, and --input describes {len(described)}. Describe all or none."
        )
    rest, number = iter(described), (None, InputSpec(None, (), {}, None))
    return [number if isinstance(value, (int, float)) else next(rest) for _, value in sample]


def _typed(sample: Named, specs: Sequence[InputSpec]) -> Named:
    """Cast a sample to the types that `--input` sets. NumPy's default, float64, otherwise becomes float32."""
    result = []
    for index, (name, value) in enumerate(sample):
        wanted = specs[index].dtype if index < len(specs) else None
        if isinstance(value, torch.Tensor) and (wanted or value.dtype == torch.float64):
            value = value.to(getattr(torch, wanted or "float32"))
        result.append((name, value))
    return result
