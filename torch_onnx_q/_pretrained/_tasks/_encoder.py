"""An encoder runs once on text, images or sound. One of both text and images, such as CLIP, gets a graph for each."""

from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor, nn
from transformers import PreTrainedModel

from torch_onnx_q._arguments._graph_spec import BATCH, Feeds, GraphSpec, Input, Stage, examples_of
from torch_onnx_q._errors import UnusableCheckpoint
from torch_onnx_q._loss import Figures, _measures
from torch_onnx_q._pretrained._samples import Kind, Preprocessor, Sample
from torch_onnx_q._pretrained._sentences import SENTENCE_EMBEDDING
from torch_onnx_q._pretrained._tasks._encoder_inputs import usual_inputs
from torch_onnx_q._pretrained._tasks._examples import arrays_of, outputs_of, takes
from torch_onnx_q._pretrained._tasks._task import Arrays, Graphs, Task, Trial
from torch_onnx_q._text._log import tolerated

# By stage: the model's method, and the name of its result.
_TOWERS = {Stage.TEXT: ("get_text_features", "text_embeds"), Stage.IMAGE: ("get_image_features", "image_embeds")}


class _ByPosition(nn.Module):
    def __init__(self, model: nn.Module, names: Sequence[str], stages: nn.Module | None) -> None:
        super().__init__()
        self.model, self.names, self.stages = model, names, stages

    def forward(self, *inputs: Tensor) -> dict[str, Tensor]:
        given, settings = dict(zip(self.names, inputs)), {"use_cache": False} if takes(self.model, "use_cache") else {}
        outputs = self.model(**given, return_dict=True, **settings)
        tensors = {name: value for name, value in outputs.items() if isinstance(value, Tensor)}
        if self.stages is not None and "last_hidden_state" in tensors and "attention_mask" in given:
            tensors[SENTENCE_EMBEDDING] = self.stages(tensors["last_hidden_state"], given["attention_mask"])
        return tensors


class _Tower(nn.Module):
    def __init__(self, model: nn.Module, names: Sequence[str], stage: Stage) -> None:
        super().__init__()
        self.model, self.names, (self.method, self.output) = model, names, _TOWERS[stage]

    def forward(self, *inputs: Tensor) -> dict[str, Tensor]:
        features = getattr(self.model, self.method)(**dict(zip(self.names, inputs)))
        return {self.output: features if isinstance(features, Tensor) else features.pooler_output}


class Encoder(Task):
    @staticmethod
    def takes(model: PreTrainedModel) -> bool:
        return not model.can_generate()

    def graphs(self) -> list[GraphSpec]:
        inputs = usual_inputs(self.model, self.model, self._run, self.processor)
        whole = self._graph(Stage.ENCODER, inputs)
        self._graphs = [whole, *self._towers(whole)]
        return self._graphs

    def _module(self, stage: Stage, model: nn.Module, names: Sequence[str]) -> _ByPosition | _Tower:
        return _Tower(model, names, stage) if stage in _TOWERS else _ByPosition(model, names, self.processor.stages)

    def _run(self, inputs: Feeds) -> dict[str, Tensor]:
        return outputs_of(self._module(Stage.ENCODER, self.model, list(inputs)), inputs)

    def _graph(self, stage: Stage, inputs: Mapping[str, Input]) -> GraphSpec:
        module = self._module(stage, self.model, list(inputs))
        return GraphSpec(stage, module, inputs, list(outputs_of(module, examples_of(inputs))))

    def _towers(self, whole: GraphSpec) -> list[GraphSpec]:
        if not all(hasattr(self.model, method) and output in whole.outputs for method, output in _TOWERS.values()):
            return []
        text = {name: each for name, each in whole.inputs.items() if not name.startswith("pixel_")}
        images = {
            name: Input(each.example, {**each.axes, 0: BATCH})
            for name, each in whole.inputs.items()
            if name not in text
        }
        with tolerated("a tower does not run alone", UnusableCheckpoint):
            return [self._graph(Stage.TEXT, text), self._graph(Stage.IMAGE, images)]
        return []

    def trials(self, reference: nn.Module, preprocessor: Preprocessor, sample: Sample) -> Iterator[Trial]:
        stage = Stage.TEXT if sample.kind is Kind.TEXT else Stage.IMAGE
        graph = next((graph for graph in self._graphs if graph.stage is stage), self._graphs[0])
        names = [graph.outputs[index] for index in _measures.telling_outputs(graph.outputs)]
        feeds = preprocessor.inputs(sample, list(graph.inputs))

        def in_pytorch(model: nn.Module) -> Arrays:
            return arrays_of(outputs_of(self._module(graph.stage, model, list(feeds)), self.fitted(feeds, model)))

        def of_files(graphs: Graphs) -> Figures:
            actual = graphs[graph.stage](arrays_of(self.fitted(feeds, self.model)))
            if type(self.model).__name__.endswith("ForCTC"):
                texts = (preprocessor.tokenizer.decode(each["logits"][0].argmax(-1)) for each in (expected, actual))
                return _measures.of_words(*texts)
            return compared(actual)

        def compared(actual: Arrays) -> Figures:
            return _measures.joined(_measures.of_output(n, _measures.Pair(expected[n], actual[n])) for n in names)

        expected = in_pytorch(reference)
        yield Trial(of_files, lambda model: compared(in_pytorch(model)))
