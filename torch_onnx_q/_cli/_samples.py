"""Example inputs, from `--input` and `--inputs`."""

from __future__ import annotations

import pathlib
import re
import zipfile
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from torch_onnx_q import _upstream
from torch_onnx_q._arguments import _dynamic_shapes, _signatures
from torch_onnx_q._cli._failure import Failure
from torch_onnx_q._cli._input_spec import InputSpec
from torch_onnx_q._cli._models import read_start
from torch_onnx_q._errors import summarize

Named = list[tuple[str | None, Any]]


def _random(spec: InputSpec, generator: torch.Generator) -> torch.Tensor:
    dtype = getattr(torch, spec.dtype or "float32")
    if dtype.is_floating_point:
        return torch.randn(spec.shape, generator=generator).to(dtype)
    return torch.ones(spec.shape, dtype=dtype)  # The one value that is a valid token, length and mask alike.


def _read(path: pathlib.Path, allow_pickle: bool) -> list[Named]:
    start = read_start(path)
    try:
        if start.startswith(b"\x93NUMPY"):
            return [[(None, _tensor(np.load(path, allow_pickle=allow_pickle)))]]
        if start.startswith(b"PK") and all(name.endswith(".npy") for name in zipfile.ZipFile(path).namelist()):
            with np.load(path, allow_pickle=allow_pickle) as arrays:
                # NumPy writes the arrays that were given by position after the named ones.
                positional = sorted((n for n in arrays if re.fullmatch(r"arr_\d+", n)), key=lambda n: int(n[4:]))
                named = [(name, _tensor(arrays[name])) for name in arrays if name not in positional]
                return [[*((None, _tensor(arrays[name])) for name in positional), *named]]
        content = torch.load(path, map_location="cpu", weights_only=not allow_pickle)
    except Exception as error:
        raise Failure(
            f"{path}: it cannot be read as samples ({summarize(error)[:120]}). "
            "Give plain arrays or tensors in a .npz, .npy or .pt file; other objects need --allow-pickle."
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
    """A name of the model's own at another position, among inputs that go by position because one name is not."""
    parameters = list(_signatures.signature_of(model).parameters)
    if all(name in parameters for name, _ in named):
        return None
    return next((name for n, (name, _) in enumerate(named) if name in parameters and parameters.index(name) != n), None)


def _matched(file: str, model: object, sample: Named, specs: Sequence[InputSpec]) -> Named:
    """Samples in the model's order. Their order in the file counts only where it cannot swap two inputs."""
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
    """By position, except that names of the model's own parameters may skip some."""
    parameters = list(_signatures.signature_of(model).parameters)
    if not all(name in parameters for name, _ in named):
        return tuple(value for _, value in named), {}
    leading = next((index for index, (name, _) in enumerate(named) if name != parameters[index]), len(named))
    return tuple(value for _, value in named[:leading]), dict(named[leading:])  # type: ignore[arg-type]


def examples(
    source: str, model: object, specs: Sequence[InputSpec], file: str | None, allow_pickle: bool
) -> tuple[list[Any], list[str], dict[str, Any]]:
    """The `(args, kwargs)` samples, the input names, and `dynamic_axes`."""
    if isinstance(model, torch.export.ExportedProgram) and not specs and file is None:
        return [_dynamic_shapes.example_inputs(model)], [], {}
    runnable = _signatures.runnable(model)
    generator = torch.Generator().manual_seed(0)
    described = _in_model_order(runnable, [(spec.name, spec) for spec in specs])
    if (moved := _misplaced(runnable, described)) is not None:
        raise Failure(
            f"--input '{moved}' is not at the place of the model's input of that name. Give them in its order."
        )
    if file is not None:
        samples = [_matched(file, runnable, sample, specs) for sample in _read(pathlib.Path(file), allow_pickle)]
        samples = [_typed(sample, [spec for _, spec in described]) for sample in samples]
    elif specs or not any(p.default is p.empty for p in _signatures.signature_of(runnable).parameters.values()):
        samples = [[(name, _random(spec, generator)) for name, spec in described]]
    else:
        raise Failure(f"{source}: it has no example inputs. Add --input x:1,3,224,224 or --inputs samples.npz.")
    if specs and len(specs) != len(samples[0]):
        raise Failure(
            f"{file}: it has {len(samples[0])} inputs, and --input describes {len(specs)}. Describe all or none."
        )
    calls = [_as_call(runnable, sample) for sample in samples]
    if not all(isinstance(value, torch.Tensor) for _, value in samples[0]) or len(
        _upstream.pytree.tree_leaves(calls[0])
    ) != len(samples[0]):
        return calls, [], {}
    parameters = list(_signatures.signature_of(runnable).parameters)
    labels = [name or sample_name for (name, _), (sample_name, _) in zip(described or samples[0], samples[0])]
    names = [
        label or (parameters[n] if n < len(parameters) and len(parameters) >= len(labels) else f"input_{n}")
        for n, label in enumerate(labels)
    ]
    return calls, names, {name: spec.axis_names for name, (_, spec) in zip(names, described) if spec.axis_names}


def _typed(sample: Named, specs: Sequence[InputSpec]) -> Named:
    """`--input` may set the type of real samples. NumPy's default, float64, is otherwise taken for float32."""
    result = []
    for index, (name, value) in enumerate(sample):
        wanted = specs[index].dtype if index < len(specs) else None
        if isinstance(value, torch.Tensor) and (wanted or value.dtype == torch.float64):
            value = value.to(getattr(torch, wanted or "float32"))
        result.append((name, value))
    return result
