"""This package has torchao quantize a float model of transformers. It only chooses the settings."""

from torch_onnx_q._pretrained._quantizing._copies import in_float32, quantized, with_linear_layers
from torch_onnx_q._pretrained._quantizing._recipes import recipe_for, warn_of_float_weights
from torch_onnx_q._pretrained._quantizing._settings import Recipe, describe, read_recipe, write_recipe
