"""This table tells that a model needs a source, without loading the source.

A source needs no row here if it has the name of its library's package and of its operators' namespace.
"""

import dataclasses


@dataclasses.dataclass(frozen=True)
class LibraryEvidence:
    packages: tuple[str, ...] = ()  # One of them defines the class of a module or of an attribute, or a base of it.
    attributes: tuple[str, ...] = ()  # A module has one of these.
    namespaces: tuple[str, ...] = ()  # The model calls an operator of one of these...
    operators: str = ""  # ...or one of these, which are named as in a table row.
    exports: bool = False  # It calls `torch.onnx.export` itself, and relies on what PyTorch's exporter does.


_ROWS = {
    "aimet": LibraryEvidence(("aimet_torch",), namespaces=("aimet",), exports=True),
    "auto_round": LibraryEvidence(("auto_round_extension",)),
    "brevitas": LibraryEvidence(("brevitas",), exports=True),
    "compressed_tensors": LibraryEvidence(
        attributes=("quantization_scheme", "ct_decompress_hook", "_original_forward_func")
    ),
    "fake_quantize": LibraryEvidence(
        packages=("torch.ao.quantization", "torchao.quantization.pt2e"),
        attributes=("fake_quant_enabled",),
        operators="""
            fake_quantize_per_tensor_affine fake_quantize_per_channel_affine fused_moving_avg_obs_fake_quant
            _fake_quantize_learnable_per_tensor_affine _fake_quantize_learnable_per_channel_affine
            fake_quantize_per_tensor_affine_cachemask fake_quantize_per_channel_affine_cachemask
            _fake_quantize_per_tensor_affine_cachemask_tensor_qparams quantized_decomposed::fake_quant_per_channel
        """,
    ),
    "modelopt": LibraryEvidence(
        ("modelopt",), operators="tensorrt::quantize_op dynamic_block_quantize_op", exports=True
    ),
    "nncf": LibraryEvidence(("nncf",), exports=True),
    "pt2e": LibraryEvidence(namespaces=("quantized_decomposed",)),
    "quanto": LibraryEvidence(("optimum.quanto",), namespaces=("quanto",)),
    "quark": LibraryEvidence(("quark",), namespaces=("quark",), exports=True),
    "stored": LibraryEvidence(attributes=("stored_weight",)),
    "torch_ao": LibraryEvidence(
        packages=("torch.ao.nn",),
        namespaces=("quantized", "_quantized", "sparse", "prepacked"),
        operators="""
            quantize_per_tensor quantize_per_tensor_dynamic quantize_per_channel dequantize _choose_qparams_per_tensor
            _make_per_tensor_quantized_tensor _make_per_channel_quantized_tensor
            _empty_affine_quantized _empty_per_channel_affine_quantized
            quantized_batch_norm quantized_max_pool1d quantized_max_pool2d quantized_max_pool3d
            quantized_gru quantized_lstm
        """,
    ),
    "torch_nn": LibraryEvidence(
        packages=("torch.nn.modules.rnn", "torch.nn.modules.transformer", "torch.nn.parallel"),
        operators="scaled_dot_product_attention gru lstm rnn_tanh rnn_relu _pack_padded_sequence _pad_packed_sequence",
    ),
    "torchao": LibraryEvidence(
        packages=("torchao",),
        namespaces=("torchao",),
        operators="""
            _int_mm _weight_int8pack_mm _weight_int4pack_mm _weight_int4pack_mm_for_cpu
            _weight_int4pack_mm_with_scales_and_zeros quantized::int4mm_packed_weight_cpu
        """,
    ),
    "torchscript": LibraryEvidence(packages=("torch.jit",)),
}


def evidence_of(source: str) -> LibraryEvidence:
    return _ROWS.get(source) or LibraryEvidence(packages=(source,), namespaces=(source,))
