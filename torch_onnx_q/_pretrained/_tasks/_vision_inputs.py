"""These functions learn from a processor's results how the inputs of a vision tower hold their pictures."""

import itertools
from collections.abc import Mapping, Sequence

from torch import Tensor

from torch_onnx_q._arguments._graph_spec import Feeds, Input, Packing, Role


def vision_inputs(example: Feeds, singles: Sequence[Feeds]) -> dict[str, Input]:
    """Describe the inputs. `example` has several pictures, and each of `singles` one of another size."""
    inputs, samples = {}, [example, *singles]
    for name, tensor in example.items():
        varying = [axis for axis in range(tensor.dim()) if len({each[name].shape[axis] for each in samples}) > 1]
        axes = {axis: f"{name}_{axis}" for axis in varying if axis}
        if packing := _packing(name, varying, samples):
            own = "patches" if name == next(iter(example)) else f"{name}_{packing.axis}"
            inputs[name] = Input(tensor, {**axes, packing.axis: own}, packing=packing)
        elif all(_is_the_size(each[name], next(iter(each.values()))) for each in singles):
            inputs[name] = Input(tensor, {}, Role.PICTURE_SIZES)
        else:
            inputs[name] = Input(tensor, axes)
    return inputs


def _is_the_size(values: Tensor, pixels: Tensor) -> bool:
    return values.numel() == 2 and values.flatten().tolist() == list(pixels.shape[-2:])


def _may_hold_grids(name: str, samples: Sequence[Feeds]) -> bool:
    """Tell whether an input has integers, and as many for each picture."""
    first = samples[0][name]
    is_a_table = first.dim() < 3 and not first.is_floating_point()
    return is_a_table and all(each[name].shape[1:] == first.shape[1:] for each in samples)


def _packing(name: str, axes: Sequence[int], samples: Sequence[Feeds]) -> Packing | None:
    """Find another input whose grids give this one's length in each sample."""
    tables = {other: x for other, x in samples[0].items() if other != name and _may_hold_grids(other, samples)}
    for axis, (other, table) in itertools.product(axes, tables.items()):
        for sides in (each for each in (table[0].numel(), 2) if table[0].numel() % each == 0):
            cells = [sum(Packing(axis, other, sides, 1).lengths(each[other])) for each in samples]
            factor = samples[0][name].shape[axis] // max(cells[0], 1)
            is_trivial = cells == [len(each[other]) for each in samples]
            if not is_trivial and [each[name].shape[axis] for each in samples] == [factor * count for count in cells]:
                return Packing(axis, other, sides, factor)
    return None


def can_be_split(inputs: Mapping[str, Input]) -> bool:
    return len({len(each.example) for each in inputs.values() if not each.packing}) == 1


def by_picture(pixels: Feeds, inputs: Mapping[str, Input]) -> list[Feeds]:
    parts = (
        pixels[name].split(packing.lengths(pixels[packing.counted_by]), packing.axis)
        if (packing := each.packing)
        else pixels[name].split(1)
        for name, each in inputs.items()
    )
    return [{name: part.contiguous() for name, part in zip(inputs, rows)} for rows in zip(*parts)]
