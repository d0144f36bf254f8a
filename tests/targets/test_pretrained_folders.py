"""Each file of a pretrained model's folder, in the runtime that it was written for."""

import numpy as np
import pytest
import torch
from torchao import quantization as ao

import measuring
import torch_onnx_q

pytestmark = pytest.mark.runtimes
GRAPHS = ("encoder_model", "decoder_model", "decoder_with_past_model")


def t5():
    import transformers

    sizes = {"vocab_size": 128, "d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 2, "num_heads": 4}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0)).eval()
    ao.quantize_(model, ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(64)))
    return model


def exported(model, folder, target):
    with torch_onnx_q.options(target=target):
        result = torch_onnx_q.export_pretrained(model, folder, verbose=False)
    assert result.ok, str(result)
    assert {path.stem for path in (folder / "onnx").iterdir()} == set(GRAPHS)
    return result


def test_tensorrt_builds_each_graph_of_an_encoder_decoder(tmp_path):
    assert len(exported(t5(), tmp_path, "tensorrt").built_by) == len(GRAPHS)


def test_an_encoder_decoder_decodes_in_openvino(tmp_path):
    model, text, tokens = t5(), torch.tensor([[5, 17, 33, 8, 61]]), torch.tensor([[0, 44, 12, 70]])
    exported(model, tmp_path, "openvino")
    encoder, first, later = (measuring.compile_for_openvino(tmp_path / "onnx" / f"{n}.onnx", 1) for n in GRAPHS)
    mask = np.ones_like(text.numpy())
    states = encoder({"input_ids": text.numpy(), "attention_mask": mask})["last_hidden_state"]
    feeds, logits = {"encoder_hidden_states": states, "encoder_attention_mask": mask}, []
    for token in tokens.numpy().T:
        decoder, feeds["input_ids"] = later if logits else first, token[:, None]
        results = decoder({port: feeds[name] for port in decoder.inputs for name in port.names if name in feeds})
        logits.append(results["logits"])
        for name in (name for port in decoder.outputs for name in port.names if name.startswith("present")):
            feeds[name.replace("present", "past_key_values")] = results[name]
    expected = model(input_ids=text, decoder_input_ids=tokens).logits.detach().numpy()
    assert measuring.sqnr(expected, np.concatenate(logits, 1)) > 100
