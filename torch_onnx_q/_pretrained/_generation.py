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
from torch_onnx_q._pretrained._tasks._task import Arrays, Generation, Graphs
from torch_onnx_q._runtime import RuntimeFailure, Session
from torch_onnx_q._targets import Host
from torch_onnx_q._tensor_tools._measures import sqnr, to_array
from torch_onnx_q._text._log import log_fallback
from torch_onnx_q._verification import Verification

# How far the logits of a whole generation may lie below those of the verified calls, and what is always enough.
_MARGIN, _ENOUGH = 20.0, 50.0
_MARGIN_WITH_CODES, _ENOUGH_WITH_CODES = 10.0, 20.0  # Any last bit can flip an activation's code.


def compare_generation(
    generation: Generation,
    host: Host,
    folder: pathlib.Path,
    files: Sequence[OnnxFile],
    so_far: Verification,
    rounds: bool,
) -> None:
    """Add a note or a problem to the graphs' verification. `rounds` says whether they round activations."""
    start, expected = time.perf_counter(), generation.in_pytorch().float().cpu().numpy()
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
    if agreement < least:
        so_far.problems.append(f"Generation differs, though single calls agree: {count}")
    else:
        so_far.highlight(count if same.all() else f"{count} That error decides the others.")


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
