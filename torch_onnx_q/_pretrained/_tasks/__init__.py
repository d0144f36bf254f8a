"""Each task turns one kind of model into the specs of its graphs."""

from transformers import PreTrainedModel

from torch_onnx_q._errors import UnusableCheckpoint
from torch_onnx_q._pretrained._tasks._decoder import Decoder
from torch_onnx_q._pretrained._tasks._encoder import Encoder
from torch_onnx_q._pretrained._tasks._encoder_decoder import EncoderDecoder
from torch_onnx_q._pretrained._tasks._task import Task
from torch_onnx_q._pretrained._tasks._token_by_token import TokenByToken
from torch_onnx_q._pretrained._tasks._vision_language import VisionLanguage
from torch_onnx_q._pretrained._tasks._without_cache import WithoutCache

# The first that takes a model gets it. The last runs the whole text in each call, and so fits any decoder.
TASKS: tuple[type[Task], ...] = (Encoder, EncoderDecoder, VisionLanguage, TokenByToken, Decoder, WithoutCache)


def task_for(model: PreTrainedModel) -> type[Task]:
    if (task := next((task for task in TASKS if task.takes(model)), None)) is None:
        raise UnusableCheckpoint(
            f"The task of {type(model).__name__} is unknown: it generates from more than text and image tokens. "
            "Export its language model alone, or pass example inputs to export()."
        )
    return task
