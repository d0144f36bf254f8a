"""This package reads the texts, pictures and sounds on which a loss is measured: the user's, or a few of our own."""

from torch_onnx_q._pretrained._samples._preprocessing import Preprocessor
from torch_onnx_q._pretrained._samples._reading import Kind, Sample, Samples, SamplesSource, read_samples
