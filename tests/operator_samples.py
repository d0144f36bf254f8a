"""Exports PyTorch's own operator samples beside a quantized layer, and judges each file by running the operator."""

import dataclasses
import re
import warnings

import numpy as np
import torch
from torch import nn
from torch.utils import _pytree as pytree

from support import dynamic, exported
from torch_onnx_q import ExportError

ROW = torch.linspace(-1, 2, 8)[None]
PER_FILE = 6  # Samples that share one export. They get one each if anything goes wrong.
# Their values are random, unset or widened, so only shapes and types are compared.
UNPREDICTABLE = re.compile(
    r"bfloat16|empty|rand|dropout|rrelu|fractional|^(bernoulli|normal|multinomial|uniform|cauchy|exponential|geometric|log_normal)\b"
)


NEED_SORTED_INPUT = (torch.bucketize, torch.searchsorted)
STOPS = "The file cannot serve this input"


@dataclasses.dataclass
class Call:
    function: object
    leaves: list
    structure: object

    @property
    def tensors(self):
        return [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]

    def __call__(self, tensors):
        given = iter(tensors)
        leaves = [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        return [leaf for leaf in pytree.tree_leaves(self.function(*args, **kwargs)) if isinstance(leaf, torch.Tensor)]

    def __str__(self):
        leaves = [f"{x.dtype}{list(x.shape)}"[6:] if isinstance(x, torch.Tensor) else x for x in self.leaves]
        return str(pytree.tree_unflatten(leaves, self.structure))


class Beside(nn.Module):
    def __init__(self, calls):
        super().__init__()
        self.calls, self.fc = calls, nn.Linear(8, 4)

    def forward(self, row, groups):
        return self.fc(row), [call(tensors) for call, tensors in zip(self.calls, groups)]


def calls_of(info, dtype=torch.float32, most=24):
    """An even spread of the samples that PyTorch runs and that give tensors."""
    torch.manual_seed(0)
    calls = []
    for sample in info.sample_inputs("cpu", dtype) if dtype in info.supported_dtypes("cpu") else ():
        leaves, structure = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
        call = Call(info.op, leaves, structure)
        results = outcome(call, call.tensors)
        if results and all(t.layout == torch.strided for t in (*call.tensors, *results)):
            # ONNX leaves open what a maximum makes of NaN, and dropout is random.
            if any(tensor.isnan().any() for tensor in call.tensors) or sample.kwargs.get("dropout_p"):
                continue
            call.leaves = [x.clone().contiguous() if isinstance(x, torch.Tensor) else x for x in leaves]
            calls += [call] if outcome(call, call.tensors) else []
    return calls if len(calls) <= most else [calls[index * len(calls) // most] for index in range(most)]


def outcome(call, tensors):
    try:
        return call([tensor.clone() for tensor in tensors])
    except Exception:
        return None


def as_array(tensor):
    tensor = tensor.float() if tensor.dtype == torch.bfloat16 else tensor
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).detach().resolve_neg().numpy()


def grown(tensor, axes, extra):
    if axes and tensor.dim() == 1 and tensor.dtype == torch.int64 and tensor[0] == 0 and (tensor.diff() >= 0).all():
        return torch.cat([tensor, tensor[-1:].expand(extra)])  # Offsets must stay in order.
    for axis in axes:
        more = tensor.index_select(axis, torch.arange(extra) % tensor.shape[axis])
        tensor = torch.cat(
            [tensor, more * (1 - torch.rand(more.shape) / 4) if tensor.is_floating_point() else more], axis
        )
    return tensor


def other_sizes(call, declared):
    """Inputs that PyTorch takes, in which the axes that the file leaves open, and that have one size, are longer."""
    open_axes = [
        [axis for axis, size in enumerate(shape[: tensor.dim()]) if not isinstance(size, int) and tensor.shape[axis]]
        for tensor, shape in zip(call.tensors, declared)
    ]
    sizes = sorted({tensor.shape[axis] for tensor, axes in zip(call.tensors, open_axes) for axis in axes})
    for size, extra in [(size, 1 + 2 * (turn % 2)) for turn, size in enumerate(sizes)]:
        tensors = [
            grown(tensor, [axis for axis in axes if tensor.shape[axis] == size], extra)
            for tensor, axes in zip(call.tensors, open_axes)
        ]
        if call.function in NEED_SORTED_INPUT:
            tensors = [tensor.sort()[0] for tensor in tensors]
        if outcome(call, tensors):
            yield tensors


def check(name, calls, is_dynamic, quantize=dynamic):
    """Raise unless the file gives PyTorch's results, or stops at a check on other sizes than the example's."""
    groups = [call.tensors for call in calls]
    axes = [[{a: torch.export.Dim.AUTO for a, n in enumerate(t.shape) if n} for t in group] for group in groups]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # A warning excuses nothing.
        file = exported(
            quantize(Beside(calls).eval()), ROW, groups, dynamic_shapes=(None, axes) if is_dynamic else None
        )
    inputs, trials = file.session.get_inputs(), [groups]
    declared = iter([value.shape for value in inputs[1:]])
    for index, call in enumerate(calls):
        shapes = [next(declared) for _ in call.tensors]
        trials += [[*groups[:index], tensors, *groups[index + 1 :]] for tensors in other_sizes(call, shapes)]
    has_stopped = False
    for trial in trials:
        feeds = map(as_array, pytree.tree_leaves((ROW, trial)))
        try:
            actual = file.session.run(None, dict(zip((value.name for value in inputs), feeds, strict=True)))[1:]
        except Exception as error:
            if trial is groups or STOPS not in str(error):
                raise
            has_stopped = True
            continue
        expected = [as_array(result) for call, tensors in zip(calls, trial) for result in outcome(call, tensors)]
        place = f"on {[[list(tensor.shape) for tensor in tensors] for tensors in trial]}"
        kinds = [[(array.shape, array.dtype.name) for array in side] for side in (actual, expected)]
        assert kinds[0] == kinds[1], f"shapes {kinds[0]}, not {kinds[1]} {place}"
        for output, wanted, got in zip(file.proto.graph.output[1:], expected, actual):
            dims = output.type.tensor_type.shape.dim
            assert all(dim.dim_value in (0, size) for dim, size in zip(dims, got.shape)), f"declared shape {place}"
            if not UNPREDICTABLE.search(name):
                finite = np.abs(wanted[np.isfinite(wanted)].astype(np.float64))
                np.testing.assert_allclose(got, wanted, 1e-3, 1e-5 * (1 + finite.max(initial=0)), err_msg=place)
    return "stops" if has_stopped else "right"


def sweep(name, calls, is_dynamic, **settings):
    """For each call: "right", "stops", "refused" or "wrong", and the details."""
    for start in range(0, len(calls), PER_FILE):
        batch = calls[start : start + PER_FILE]
        if len(batch) > 1 and verdict(name, batch, is_dynamic, **settings)[0] == "right":
            yield from (("right", "") for _ in batch)
            continue
        for call in batch:
            kind, details = verdict(name, [call], is_dynamic, **settings)
            yield kind, f"{call}: {details}"


def verdict(name, calls, is_dynamic, **settings):
    try:
        return check(name, calls, is_dynamic, **settings), ""
    except ExportError as error:
        is_named = error.operator or "xis" in error.reason
        return "refused" if is_named else "wrong", " ".join(str(error).split())[:400]
    except Exception as error:
        return "wrong", f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
