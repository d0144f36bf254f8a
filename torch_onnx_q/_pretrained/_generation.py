"""This verifies a folder as a whole: its files generate a few tokens, beside PyTorch with its own cache."""

import contextlib
import functools
import pathlib
import time
from collections.abc import Iterator, Sequence

import numpy as np

from torch_onnx_q._arguments._graph_spec import GraphSpec
from torch_onnx_q._errors import summarize
from torch_onnx_q._pretrained._layouts._layout import OnnxFile
from torch_onnx_q._pretrained._tasks._examples import outputs_of
from torch_onnx_q._pretrained._tasks._task import Arrays, Generation, Graphs
from torch_onnx_q._runner._reference import Reference
from torch_onnx_q._runtime import RuntimeFailure, Session
from torch_onnx_q._targets import Host
from torch_onnx_q._tensor_tools._measures import sqnr, to_array
from torch_onnx_q._text._log import log_fallback
from torch_onnx_q._verification import Verification

# How far the logits of a whole generation may lie below those of the verified calls, and what is always enough.
_MARGIN, _ENOUGH = 20.0, 50.0
_MARGIN_WITH_CODES, _ENOUGH_WITH_CODES = 10.0, 20.0  # Any last bit can flip an activation's code.
# A trained model in 16 bits is chaotic on the verified calls' random state, so those limits can admit anything.
# Below this figure, float activations must also come near what PyTorch's own generation keeps under noise.
_SUSPECT, _MARGIN_BELOW_NOISE, _TIMES_THE_NOISE = 28.0, 10.0, (1, 2, 4)


def compare_generation(
    generation: Generation,
    host: Host,
    folder: pathlib.Path,
    files: Sequence[OnnxFile],
    so_far: Verification,
    rounds: bool,
    noise: float,
) -> None:
    """Add a note or a problem to the graphs' verification.

    `rounds` says whether they round activations, and `noise` is the relative error of a right layer.
    """
    start, expected = time.perf_counter(), outputs_of(generation.module, generation.inputs).float().cpu().numpy()
    try:
        with opened(host, folder, files, time.perf_counter() - start) as graphs:
            actual = generation.in_files(graphs, expected.argmax(-1))
    except RuntimeFailure as error:
        log_fallback("the runtime fails while it generates")
        so_far.problems.append(f"ONNX Runtime cannot generate with the file. {summarize(error)}")
        return
    same, agreement = expected.argmax(-1) == actual.argmax(-1), min(map(sqnr, expected, actual))
    verified = min(min(each.sqnr, each.noise_floor) for each in so_far.outputs if each.name == "logits")
    least = min(verified - _MARGIN_WITH_CODES, _ENOUGH_WITH_CODES)
    least = least if rounds else max(least, min(verified - _MARGIN, _ENOUGH))
    count = f"{same.sum()} of {same.size} greedy tokens are PyTorch's, and the logits agree to {agreement:.0f} dB."
    floors = (_noise_floor(generation, expected, noise * times, seed=times) for times in _TIMES_THE_NOISE)
    is_suspect = not rounds and agreement < _SUSPECT
    if agreement < least or (is_suspect and all(agreement < floor - _MARGIN_BELOW_NOISE for floor in floors)):
        so_far.problems.append(f"Generation differs, though single calls agree: {count}")
    else:
        so_far.highlight(count if same.all() else f"{count} That error decides the others.")


def _noise_floor(generation: Generation, expected: np.ndarray, noise: float, seed: int) -> float:
    """Return how well PyTorch's generation agrees with itself under noise, for as long as both read the same tokens."""
    sample = (tuple(generation.inputs.values()), dict[str, object]())
    (noisy,) = Reference(generation.module, evaluate=True).noisy_outputs(sample, noise, flipped_share=0, seed=seed)
    differs = expected.argmax(-1) != noisy.argmax(-1)
    is_comparable = differs.cumsum(-1) == differs  # Up to the first token that differs, and with it.
    return min(sqnr(row[steps], other[steps]) for row, other, steps in zip(expected, noisy, is_comparable))


@contextlib.contextmanager
def opened(
    host: Host, folder: pathlib.Path, files: Sequence[OnnxFile], seconds_in_pytorch: float = 0
) -> Iterator[Graphs]:
    """Load a folder's files in the runtime, and give a function for each graph."""
    with host.started() as (runtime, _):
        runtime.allow_for(sum(path.stat().st_size for path in folder.rglob("*.onnx*")), seconds_in_pytorch)
        sessions = [(file, host.open(runtime, folder / file.name)) for file in files]
        yield {
            graph.stage: functools.partial(_run, session, file, graph)
            for file, session in sessions
            for graph in file.graphs
        }


def _run(session: Session, file: OnnxFile, graph: GraphSpec, arrays: Arrays) -> Arrays:
    feeds = {name: arrays[name] for name in graph.all_inputs()}
    if file.switch:  # The other side's state must be there too, and is empty.
        others = {name: each for name, each in file.graphs[0].example().items() if name not in feeds}
        feeds |= {name: to_array(tensor[:, :, :0]) for name, tensor in others.items()}
        feeds[file.switch] = np.array([graph is file.graphs[0]])
    results = session.run({file.own_names.get(name, name): array for name, array in feeds.items()})
    return {name: results[file.own_names.get(name, name)] for name in graph.outputs}
