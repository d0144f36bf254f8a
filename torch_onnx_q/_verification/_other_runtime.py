"""This step checks a file that is right in its host in the target's own runtime, or on another provider."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from torch_onnx_q._findings import listed
from torch_onnx_q._graph._onnx_graph import MODULE, all_nodes
from torch_onnx_q._targets import Driver
from torch_onnx_q._tensor_tools import _measures
from torch_onnx_q._verification import _inputs
from torch_onnx_q._verification._compiling import CutFile, compile_and_run
from torch_onnx_q._verification._end_to_end import GROSS_ERROR, Comparison, EndToEnd
from torch_onnx_q._verification._file import File
from torch_onnx_q._verification._result import Verification

_TYPICAL_ERROR = 40.0  # dB. A compiler may drop a rounding in the whole file that it keeps in each layer apart.
_MOST_NAMES = 3


@dataclasses.dataclass(frozen=True)
class OtherRuntime:
    driver: Driver
    file: File
    runs: Sequence[Comparison]  # In the host.
    cut: CutFile | None
    end_to_end: Callable[..., EndToEnd]  # Of the outputs' names and their runs.
    result: Verification

    def check(self) -> None:
        """Add what it finds to the result."""
        driver, file, result = self.driver, self.file, self.result
        whole = compile_and_run(driver, file.path, [_inputs.feeds(file.inputs, run.sample) for run in self.runs])
        if not whole.name:
            missed = (
                f"{driver.device} was not checked."
                if driver.device
                else "The file was not given to its target's own runtime."
            )
            result.is_complete = not driver.is_required
            (result.problems.append if driver.is_required else result.highlight)(f"{missed} {whole.problem}")
        elif whole.problem:
            result.problems.append(f"{whole.name} cannot take the file. {whole.problem}")
        elif whole.outputs is None:
            result.built_by.append(whole.name)
        else:
            result.runtimes.append(whole.name)
            if whole.integer_kernels is not None:
                result.integer_kernels = min(whole.integer_kernels, result.quantized_kernels)
            if whole.on_the_cpu is not None:
                self._place_layers(whole.on_the_cpu)
            if problem := self._problem_in(whole.outputs):
                result.problems.append(f"The file is right in ONNX Runtime, and not in {whole.name}. {problem}")

    def _place_layers(self, on_the_cpu: Mapping[str, str]) -> None:
        """Say where each layer runs. It is on the CPU if any of its arithmetic is."""
        device, nodes = self.driver.device, {node.name: node for node in all_nodes(self.file.model)}
        modules = [nodes[name].metadata_props.get(MODULE, "") for name in on_the_cpu if name in nodes]
        for layer in self.result.layers:
            layer.device = "CPU" if layer.module in modules else device
        if not on_the_cpu:
            return self.result.highlight(f"All layers run on {device}.")
        names, operators = ([*dict.fromkeys(filter(None, each))] for each in (modules, on_the_cpu.values()))
        places = f" in {listed(names, _MOST_NAMES)}" if names else ""
        self.result.highlight(f"{device} leaves {listed(operators, _MOST_NAMES)} to the CPU{places}.")

    def _problem_in(self, outputs: list[dict[str, np.ndarray]]) -> str:
        names = [str(value.name) for value in self.file.outputs]
        actual = ([results[name] for name in names] for results in outputs)
        runs = [dataclasses.replace(run, actual=arrays) for run, arrays in zip(self.runs, actual)]
        overall = self.end_to_end(names, runs)
        if overall.problem_of_shapes:
            return overall.problem_of_shapes
        self.result.outputs = overall.results()
        has_equal_codes = False
        if self.cut is not None:
            layers = compile_and_run(self.driver, self.cut.path, [self.cut.feeds])
            if layers.outputs is None:
                self.result.notes.append(f"{layers.name} ran only the whole file, and no layer apart. {layers.problem}")
            elif (first := self.cut.first_difference(layers.outputs[0])) is not None:
                self.result.layers.append(first)
                return f"The first layer that differs is {first}."
            else:
                has_equal_codes = self.cut.has_equal_codes(layers.outputs[0])
        if self.driver.noise and not has_equal_codes:
            # Its layers are a step off, and so may most values at the end be.
            return overall.problem(GROSS_ERROR, (1, 10))
        typical = self.end_to_end(names, runs, measure=_measures.typical_sqnr)
        return overall.problem(GROSS_ERROR, (1, 10)) or typical.problem(_TYPICAL_ERROR, (1, 10))
