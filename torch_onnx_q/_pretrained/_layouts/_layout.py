"""A layout names a folder's files and writes its configs. It knows the graphs by their specs, and no task."""

import abc
import dataclasses
import pathlib
from collections.abc import Mapping, Sequence

import onnx_ir as ir
from transformers import PreTrainedModel

from torch_onnx_q._arguments._graph_spec import GraphSpec
from torch_onnx_q._findings import Findings
from torch_onnx_q._pretrained._processor import Processor
from torch_onnx_q._targets import Capabilities


@dataclasses.dataclass(frozen=True)
class OnnxFile:
    name: str  # Within the folder.
    graphs: Sequence[GraphSpec]  # One, or two as the sides of an If.
    switch: str = ""  # The input that runs the first of two graphs if it is true.
    external_data: bool = False  # Even below 2 GB.
    loops: bool = False  # It runs its graph on each picture in turn.
    own_names: Mapping[str, str] = dataclasses.field(default_factory=dict)  # Of inputs and outputs, for its consumer.


@dataclasses.dataclass(frozen=True)
class Written:
    file: OnnxFile
    model: ir.Model
    shares_cache: bool  # A past and its present may be one buffer, longer than needed.


@dataclasses.dataclass
class Layout(abc.ABC):
    graphs: Sequence[GraphSpec]
    capabilities: Capabilities  # Of the target.
    model_type: str

    @abc.abstractmethod
    def applies(self) -> bool: ...

    @abc.abstractmethod
    def files(self) -> list[OnnxFile]: ...

    def write_configs(
        self,
        folder: pathlib.Path,
        model: PreTrainedModel,
        processor: Processor,
        written: Sequence[Written],
        findings: Findings,
    ) -> None:
        """Write what its consumer needs beside the files and the configs of transformers."""
        return None
