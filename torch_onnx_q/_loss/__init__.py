"""This package measures what a file loses against the float model. Whether it is the quantized one is not its job."""

from torch_onnx_q._loss._measures import Figures
from torch_onnx_q._loss._ranking import rank_layers
from torch_onnx_q._loss._result import LayerLoss, Loss
