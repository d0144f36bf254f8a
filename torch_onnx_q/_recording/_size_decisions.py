"""This module notes each place where the model reads a dynamic size, since a trace keeps only one answer."""

import contextlib
import dataclasses
import inspect
import linecache
import re
import threading
import types
from collections.abc import Callable, Iterator

import sympy
import torch
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv, statically_known_true

from torch_onnx_q._graph._fx_nodes import module_path
from torch_onnx_q._graph._guards import Cause, Guard, size_at
from torch_onnx_q._graph._input_sizes import InputSizes
from torch_onnx_q._graph._source_lines import innermost_line, is_users, source_line, user_frame
from torch_onnx_q._graph._strides import layout_conditions, observable_copies
from torch_onnx_q._process._patches import evaluating_sizes_by, hearing_sizes_as_text, switched
from torch_onnx_q._recording._statements import checks_an_argument, numbers_in_texts, writes_a_message
from torch_onnx_q._text._log import log_fallback

_READERS = ("__bool__", "__int__", "__index__", "__float__")
_MENTIONS_0_OR_1 = re.compile(r"[=<>]\s*[01]\b|\b[01]\s*[=!<>]")


class SizeDecisions:
    """It collects the guards of one trace. `where` gives the running module, and its source if that is not Python."""

    def __init__(self, where: Callable[[], tuple[str, str]] = lambda: ("", "")) -> None:
        self._where = where
        self._noted: list[Guard] = []  # In the trace's own symbols.
        self._test_for_0: Guard | None = None
        self._reads_are_the_models = False
        # It sees each of the model's reads first, and may answer a test in the place of the example.
        self.on_read: Callable[[SymNode, types.FrameType | None], bool | None] = lambda node, frame: None
        # It may answer a test or a count that depends on a tensor's values, where the trace would fail.
        self.on_unknown: Callable[[sympy.Basic], bool | int | None] = lambda question: None

    def guards(self, sizes: InputSizes) -> list[Guard]:
        found = [
            dataclasses.replace(guard, condition=sizes.with_fixed_sizes(sizes.in_places(guard.condition)))
            for guard in self._noted
            if sizes.knows(guard.condition)
        ]
        if self._test_for_0 is not None:
            found += [dataclasses.replace(self._test_for_0, condition=size_at(at) > 0) for at in sizes.free_places()]
        suspects = tuple(sorted({size for guard in found for size in guard.suspects}))
        found.sort(key=lambda guard: guard.cause in (Cause.TEXT, Cause.LAYOUT))  # Of equal guards, the first stays.
        return [dataclasses.replace(guard, suspects=suspects) for guard in dict.fromkeys(found) if guard.places]

    def note(self, condition: sympy.Basic, cause: Cause, is_implied: bool = False) -> None:
        self._noted.append(self._guard(condition, cause, is_implied))

    def _guard(self, condition: sympy.Basic, cause: Cause, is_implied: bool = False) -> Guard:
        module, source = self._where()
        return Guard(condition, cause, module, innermost_line(source or user_frame()), is_implied)

    def made_for_the_model(self) -> contextlib.AbstractContextManager[None]:
        """Count the reads that this package makes in a block, as it interprets TorchScript, as the model's own."""
        return switched(self, "_reads_are_the_models", True)

    @contextlib.contextmanager
    def watching(self, with_operators: bool = False) -> Iterator[None]:
        """Listen to this thread's reads. `with_operators` adds the numbers that PyTorch's own operators keep."""
        evaluate, thread = ShapeEnv.evaluate_sym_node, threading.get_ident()

        def listen(environment: ShapeEnv, node: SymNode, *args: bool, **kwargs: bool) -> object:
            frame = _reading_frame() if threading.get_ident() == thread else None
            if frame is None and not self._reads_are_the_models:
                if with_operators and node.pytype is not bool and node.hint is not None:
                    self.note(condition_of(node), Cause.CALL)
            elif frame is None or not checks_an_argument(frame) or node.hint is None:
                if (answer := self.on_read(node, frame)) is not None:
                    return answer
                self._note_read(node, frame)
            try:
                return evaluate(environment, node, *args, **kwargs)
            except GuardOnDataDependentSymNode:
                if node.pytype is float or (assumed := self.on_unknown(node.expr)) is None:
                    raise
                log_fallback("a condition on data is taken one way")
                return assumed

        def hear_text(frame: types.FrameType, size: torch.SymInt) -> None:
            if size.node.hint is not None and not writes_a_message(frame):
                guard = self._guard(condition_of(size.node), Cause.TEXT)
                self._noted.append(dataclasses.replace(guard, suspects=numbers_in_texts(frame)))

        with evaluating_sizes_by(listen), hearing_sizes_as_text(hear_text):
            yield

    def note_layout(self, tensor: torch.Tensor, memory_format: object = None) -> None:
        for condition in layout_conditions(tensor, memory_format):
            self.note(condition, Cause.LAYOUT)

    def note_copies(self, graph: torch.fx.Graph) -> None:
        """Note a guard for each call such as `contiguous()`, if a later write shows whether it has copied."""
        for node, conditions in observable_copies(graph):
            self._noted += [Guard(each, Cause.COPY, module_path(node), source_line(node)) for each in conditions]

    def _note_read(self, node: SymNode, frame: types.FrameType | None) -> None:
        if node.hint is None:
            return
        if node.pytype is not bool:
            self.note(condition_of(node), Cause.NUMBER)
        elif node.expr.free_symbols:
            taken = torch.SymBool(node) if node.hint else torch.sym_not(torch.SymBool(node))
            self.note(condition_of(node), Cause.BRANCH, is_implied=statically_known_true(taken))
        elif self._test_for_0 is None and (frame is None or _may_test_for_0(frame)):
            # sympy takes each size for positive, so such a test arrives here answered, and without its size.
            self._test_for_0 = self._guard(sympy.true, Cause.BRANCH)


def condition_of(node: SymNode) -> sympy.Basic:
    """Return the condition under which a symbol has the value that it has for the example."""
    if node.pytype is not bool:
        return sympy.Eq(node.expr, node.hint)
    return node.expr if node.hint else sympy.Not(node.expr)


def _reading_frame() -> types.FrameType | None:
    """Return the user's frame, if it is what turns a symbol into a Python value. Kernels do that all the time."""
    frame = inspect.currentframe()
    for _ in range(8):
        if frame is None or frame.f_back is None:
            break
        if is_users(frame.f_back.f_code.co_filename):
            return frame.f_back if frame.f_code.co_name in _READERS else None
        frame = frame.f_back
    return None


def _may_test_for_0(frame: types.FrameType) -> bool:
    """Tell whether a frame's line may test for 0. One without a comparison tests the truth of a size or a result."""
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno, frame.f_globals)
    return bool(_MENTIONS_0_OR_1.search(line)) or not re.search(r"[=!]=|[<>]", line)
