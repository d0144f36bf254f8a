"""How each layer of a captured model is quantized, and the signs of quantization that was missed."""
