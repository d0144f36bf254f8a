"""An encoder runs once on text, images or sound."""

from collections.abc import Sequence

from torch import Tensor, nn
from transformers import PreTrainedModel

from torch_onnx_q._arguments._graph_spec import Feeds, GraphSpec, Stage, examples_of
from torch_onnx_q._pretrained._tasks._encoder_inputs import usual_inputs
from torch_onnx_q._pretrained._tasks._examples import outputs_of, takes
from torch_onnx_q._pretrained._tasks._task import Task


class _ByPosition(nn.Module):
    def __init__(self, model: PreTrainedModel, names: Sequence[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: Tensor) -> dict[str, Tensor]:
        settings = {"use_cache": False} if takes(self.model, "use_cache") else {}
        outputs = self.model(**dict(zip(self.names, inputs)), return_dict=True, **settings)
        return {name: value for name, value in outputs.items() if isinstance(value, Tensor)}


class Encoder(Task):
    @staticmethod
    def takes(model: PreTrainedModel) -> bool:
        return not model.can_generate()

    def graphs(self) -> list[GraphSpec]:
        inputs = usual_inputs(self.model, self.model, self._run, self.processor)
        outputs = self._run(examples_of(inputs))
        return [GraphSpec(Stage.ENCODER, _ByPosition(self.model, list(inputs)), inputs, list(outputs))]

    def _run(self, inputs: Feeds) -> dict[str, Tensor]:
        return outputs_of(_ByPosition(self.model, list(inputs)), inputs)
