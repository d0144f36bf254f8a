"""Pretrained models, downloaded by name."""

import pytest
import torch
from torch.ao.nn.quantized.dynamic import Linear
from torch.ao.quantization import quantize_dynamic

import torch_onnx_q
import zoo
from networks import eager_mobilenet
from promise import greedy_tokens
from support import File, axes, exported

pytestmark = pytest.mark.real_models
REVIEWS = {
    "A warm, funny and beautifully acted film.": 1,
    "I loved every minute of it!": 1,
    "Dull.": 0,
    "The plot makes no sense, the jokes fall flat, and it goes on for far too long.": 0,
}


@pytest.fixture(scope="module")
def transformers():
    import transformers

    return transformers


def check(model, path, kwargs, others, shapes=None):
    """Every quantized Linear is on an integer kernel, and the end is as close as PyTorch is to itself."""
    torch_onnx_q.export(model, (), path, kwargs=kwargs, dynamic_shapes=shapes, verbose=False)
    result = torch_onnx_q.verify(model, path, [kwargs, *others])
    assert result.ok, str(result)
    linear = {name for name, module in model.named_modules() if isinstance(module, Linear)}
    assert {layer.module for layer in result.layers if layer.on_integer_kernel} == linear
    assert result.outputs[0].sqnr > min(result.outputs[0].noise_floor - 10, 30)
    file = File(path)
    assert file.kernels["MatMulIntegerToFloat"] + file.kernels["MatMulInteger"] == len(linear) and file.domains == {""}
    return file


@pytest.mark.parametrize(
    "name, kind", [(zoo.MINILM, "AutoModel"), (zoo.DISTILBERT, "AutoModelForSequenceClassification")]
)
def test_text_encoders(name, kind, transformers, path):
    model = quantize_dynamic(getattr(transformers, kind).from_pretrained(name).eval())
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    example, reviews = (
        dict(tokenizer(texts, padding=True, return_tensors="pt")) for texts in (["Hello", "Hello there"], list(REVIEWS))
    )
    file = check(model, path, example, [reviews], {key: {0: "batch", 1: "length"} for key in example})
    if name == zoo.DISTILBERT:
        logits = file.session.run(None, {key: tensor.numpy() for key, tensor in reviews.items()})[0]
        assert logits.argmax(-1).tolist() == model(**reviews).logits.argmax(-1).tolist() == list(REVIEWS.values())


def test_whisper(transformers, path):
    model = quantize_dynamic(transformers.WhisperModel.from_pretrained("openai/whisper-tiny").eval())
    features = {"input_features": torch.randn(1, 80, 3000) / 2}
    check(model.encoder, path, features, [])
    with torch.no_grad():
        encoded = model.encoder(**features).last_hidden_state
    inputs = {"input_ids": torch.tensor([[50258, 50259, 50359]] * 2), "encoder_hidden_states": encoded.repeat(2, 1, 1)}
    check(
        model.decoder, path, inputs, [], {"input_ids": {0: "batch", 1: "length"}, "encoder_hidden_states": {0: "batch"}}
    )


@pytest.mark.parametrize("flow", ["fx", pytest.param("xnnpack", marks=pytest.mark.long), "x86"])
def test_resnet(flow):
    original, images = zoo.classifier(), zoo.images(4)
    model = zoo.fx_static(original, images) if flow == "fx" else zoo.pt2e(original, images, zoo.quantizer(flow))
    file = exported(model, images[:2], **axes(0))
    assert file.proto.ByteSize() < 0.27 * sum(parameter.nbytes for parameter in original.parameters())
    assert file.float_kernels == 0 and file.kernels["QLinearConv"] == (12 if flow == "x86" else 20)
    assert file.db(images) > 28 and torch_onnx_q.verify(model, file.proto, [(images,)]).ok


@pytest.mark.long
def test_an_eager_mobilenet_at_full_size():
    images = zoo.images(4)
    model = eager_mobilenet(images, width=32, depth=6)
    file = exported(model, images, **axes(0, 2, 3))
    assert file.float_kernels == 0 and torch_onnx_q.verify(model, file.proto, [(images,)]).ok


@pytest.mark.parametrize("bits, target", [pytest.param(8, "onnx", marks=pytest.mark.long), (4, "onnxruntime")])
def test_greedy_decoding_gives_pytorchs_tokens(bits, target, path):
    model = zoo.weight_only(zoo.language_model(), bits)
    with torch_onnx_q.options(target=target):
        torch_onnx_q.export(model, model.example(2, 3, 4), path, verbose=False, **model.export_settings())
    file = File(path)
    assert torch.equal(*greedy_tokens(model, file))
    assert file.bytes < 135e6 * (bits / 8 + 0.14)


def test_a_float_longformer_exports_and_analyzes(transformers):
    sizes = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 32,
        "vocab_size": 50,
    }
    model = zoo.FirstOutput(
        transformers.LongformerModel(transformers.LongformerConfig(attention_window=4, **sizes))
    ).eval()
    inputs = torch.randint(3, 50, (1, 16)), torch.ones(1, 16).long()
    with pytest.warns(torch_onnx_q.ExportWarning, match="branches on the values of an integer input"):
        assert exported(model, *inputs).db(*inputs) > 90
    analysis = torch_onnx_q.analyze(model, inputs)
    assert analysis.error is None and len(analysis.float_layers) > 6 and analysis.parameters["float32"] > 1000
