"""Folders and files of target="web" in Chromium, on WebAssembly and on WebGPU. The judge is PyTorch."""

import json

import numpy as np
import pytest
import torch

import torch_onnx_q
from architectures import decoder, int4
from flows import FLOWS
from folders import SMALL, in_pytorch, pretrained
from measuring import sqnr
from torch_onnx_q._targets import Capabilities
from vision_language import letters, model_of, processed, processor_of

pytestmark = [pytest.mark.browser, pytest.mark.filterwarnings("ignore:The file loses very much")]
DEVICES = ("wasm", "webgpu")
TEXTS = ["A short one", "This text is a good deal longer"]
DELTA = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 1, "linear_num_value_heads": 2}
DECODERS = {
    "llama": {"tie_word_embeddings": True, "hidden_size": 128},
    "gemma3_text": {},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": DELTA | {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "head_dim": 32},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    "gemma2": {"head_dim": 32, "sliding_window": 9, "attn_logit_softcapping": 2.0},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16, "sliding_window": 9},
    "gpt2": {},
}
GENERATE = """async ({ device, kind, inputs }) => {
  const model = await hf[kind].from_pretrained("chat", { device });
  const tensors = Object.entries(inputs).map(([name, { type, data, dims }]) => [
    name, new hf.Tensor(type, type === "int64" ? data.map(BigInt) : data, dims),
  ]);
  const settings = { max_new_tokens: 6, min_new_tokens: 6, do_sample: false, return_dict_in_generate: true };
  const { sequences, past_key_values } = await model.generate({ ...Object.fromEntries(tensors), ...settings });
  const places = new Set(Object.values(past_key_values).map((tensor) => tensor.location));
  return { tokens: sequences.tolist().map((row) => row.slice(-6).map(Number)), cache: [...places] };
}"""


def for_javascript(inputs):
    arrays = {name: np.asarray(value) for name, value in inputs.items()}
    return {name: {"type": x.dtype.name, "dims": x.shape, "data": x.flatten().tolist()} for name, x in arrays.items()}


def on_both(folder, function, **arguments):
    import browser

    return browser.evaluated(folder, function, *({"device": device, **arguments} for device in DEVICES))


def by_recipe(model):
    from torch_onnx_q._pretrained import _quantizing

    plain = _quantizing.with_linear_layers(model)
    return _quantizing.quantized(plain, _quantizing.recipe_for(plain, 4, (), Capabilities()))


def with_float_weights(model, kind):
    """The same model as transformers can run it, with torchao's own values in stacks again."""
    tensors = {name: x.dequantize() for name, x in model.state_dict().items()}
    twin = decoder(kind, **DECODERS[kind])
    for name, parameter in twin.named_parameters():
        if name not in tensors:
            experts, _, layer = name.rpartition(".")
            part = f"{layer.removesuffix('_bias')}.{'bias' if layer.endswith('_bias') else 'weight'}"
            stack = torch.stack([tensors[f"{experts}.{number}.{part}"] for number in range(len(parameter))])
            tensors[name] = stack.mT if stack.dim() == 3 and twin.get_submodule(experts).is_transposed else stack
        parameter.data = tensors[name]
    return twin


def long(*values):
    return [pytest.param(value, marks=pytest.mark.long) for value in values]


@pytest.mark.parametrize(
    "kind", ["llama", "lfm2", *long("gemma3_text", "qwen3_5_text", "qwen3_moe", "gemma2", "gpt_oss", "gpt2")]
)
def test_a_padded_batch_gets_pytorchs_tokens_and_its_cache_stays_on_the_gpu(kind, tmp_path, monkeypatch):
    monkeypatch.setattr("torch_onnx_q._pretrained._layouts._transformers_js.LARGEST_CHUNK", 20_000)
    model = by_recipe(decoder(kind, **DECODERS[kind]))
    rows = torch.randint(3, 96, (2, 40), generator=torch.Generator().manual_seed(0))  # From 32 on, a kernel changes.
    rows[1, :29] = 0
    pretrained(model, tmp_path, "web", verify=False)
    chunks = json.loads((tmp_path / "config.json").read_text())["transformers.js_config"]["use_external_data_format"]
    assert chunks["model.onnx"] == len(list(tmp_path.glob("onnx/model.onnx_data*"))) > 1
    inputs = for_javascript({"input_ids": rows, "attention_mask": (rows != 0).long()})
    results = on_both(tmp_path, GENERATE, kind="AutoModelForCausalLM", inputs=inputs)
    expected = [in_pytorch(with_float_weights(model, kind), row[row != 0].tolist(), 6) for row in rows]
    assert results == [{"tokens": expected, "cache": [place]} for place in ("cpu", "gpu-buffer")]


@pytest.mark.parametrize("kind", ["idefics3", *long("gemma3", "qwen3_vl", "qwen3_5", "mistral3")])
def test_a_model_that_sees_gets_pytorchs_tokens(kind, tmp_path):
    model, processor = model_of(kind), processor_of(kind)
    int4(model.get_decoder())
    pretrained(model, tmp_path, "web", tokenizer=processor, verify=False)
    inputs = processed(kind, processor, [(50, 90), (50, 90)])
    expected = model.generate(**inputs, max_new_tokens=6, min_new_tokens=6, do_sample=False)[:, -6:].tolist()
    given = {name: x.bool() if name == "pixel_attention_mask" else x for name, x in inputs.items()}
    results = on_both(tmp_path, GENERATE, kind="AutoModelForImageTextToText", inputs=for_javascript(given))
    assert [result["tokens"] for result in results] == [expected] * 2


PIPELINE = """async ({ device, task, input, settings }) => {
  const result = await (await hf.pipeline(task, "chat", device === "wasm" ? {} : { device }))(input, settings);
  return result.tolist?.() ?? result;
}"""


@torch.no_grad()
def test_an_encoders_pipeline_gives_pytorchs_states(tmp_path):
    import transformers

    torch.manual_seed(0)
    model = int4(transformers.BertModel(transformers.BertConfig(vocab_size=288, **SMALL)).eval())
    (tokenizer := letters()).padding_side = "right"
    pretrained(model, tmp_path, "web", tokenizer=tokenizer, verify=False)
    expected = model(**tokenizer(TEXTS, padding=True, return_tensors="pt")).last_hidden_state.numpy()
    for states in on_both(tmp_path, PIPELINE, task="feature-extraction", input=TEXTS, settings={}):
        assert sqnr(expected, np.array(states)) > 80


def test_an_encoder_decoders_pipeline_gives_pytorchs_text(tmp_path):
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 274, "d_model": 64, "d_ff": 64, "d_kv": 32, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0, initializer_factor=3.0)
    model, tokenizer = int4(transformers.T5ForConditionalGeneration(config).eval()), letters()
    pretrained(model, tmp_path, "web", tokenizer=tokenizer, verify=False)
    tokens = model.generate(**tokenizer(TEXTS[1], return_tensors="pt"), max_new_tokens=6)
    expected = [{"generated_text": tokenizer.decode(tokens[0], skip_special_tokens=True)}]
    settings = {"max_new_tokens": 6}
    assert expected[0]["generated_text"]
    assert on_both(tmp_path, PIPELINE, task="text2text-generation", input=TEXTS[1], settings=settings) == [expected] * 2


SESSION = """async ({ device, inputs }) => {
  const session = await ort.InferenceSession.create("model.onnx", { executionProviders: [device] });
  const feeds = { [session.inputNames[0]]: new ort.Tensor("float32", inputs.x.data, inputs.x.dims) };
  return Array.from((await session.run(feeds))[session.outputNames[0]].data);
}"""


@pytest.mark.parametrize("name", ["Static, FX", *long("Dynamic linear", "Dynamic, per token", "int8 weights")])
def test_a_plain_export_is_one_file_that_onnxruntime_web_runs(name, tmp_path):
    torch.manual_seed(0)
    model = (flow := FLOWS[name]).build()
    with torch_onnx_q.options(target="web"):
        torch_onnx_q.export(model, (flow.x,), tmp_path / "model.onnx", verbose=False)
    assert [file.name for file in tmp_path.iterdir()] == ["model.onnx"]
    for values in on_both(tmp_path, SESSION, inputs=for_javascript({"x": flow.x})):
        assert sqnr(model(flow.x).detach().numpy().flatten(), np.array(values)) > flow.decibels


def chat_on_the_page(folder, message, count, has_webgpu):
    """Return the page's status, the tokens of its answer, and the text that it shows."""
    import browser

    with browser.page_at(folder, f"?tokens={count}", has_webgpu) as page:
        page.wait_for_selector("#send:enabled, #status:has-text('Error')")
        assert page.evaluate("download.value") == 100, page.inner_text("#status")
        page.fill("#message", message)
        page.click("#send")
        page.wait_for_selector(".assistant[data-tokens], #status:has-text('Error')", state="attached")
        assert page.locator("#messages p *").count() == 0 and page.text_content(".user") == message
        tokens = json.loads(f"[{page.get_attribute('.assistant', 'data-tokens')}]")
        return page.inner_text("#status"), tokens, page.text_content(".assistant")


@pytest.mark.parametrize(("has_webgpu", "device"), [(True, "WebGPU"), (False, "WebAssembly")])
def test_the_example_page_streams_text_and_falls_back(has_webgpu, device, tmp_path):
    model, tokenizer, message = int4(decoder(vocab_size=288)), letters(), "<b>Hi</b>"
    tokenizer.add_tokens([f"<i>{number}" for number in range(288 - len(tokenizer))])
    model.lm_head = torch.nn.Linear(64, 288)
    model.lm_head.bias.data[-14:] += 10  # So that it answers in markup.
    pretrained(model, tmp_path, "web", tokenizer=tokenizer, verify=False)
    expected = in_pytorch(model, tokenizer(message).input_ids, 4)
    status, tokens, text = chat_on_the_page(tmp_path, message, 4, has_webgpu)
    assert (status, tokens, text) == (f"Running on {device}.", expected, tokenizer.decode(expected)) and "<i>" in text


@pytest.mark.long
def test_smollm_chats_on_the_example_page_with_the_tokens_of_python(tmp_path):
    import transformers
    from chatting import Chat

    pretrained("hf://HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path, "web", quantize="int4", verify=False)
    question, chat, expected = "What is the capital of France?", Chat(tmp_path / "onnx"), []
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    new = tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)[
        "input_ids"
    ]
    for _ in range(7):
        expected += (new := [int(chat.say([new], [[1] * len(new)]).argmax())])
    for has_webgpu in (False, True):
        _, tokens, text = chat_on_the_page(tmp_path, question, 7, has_webgpu)
        assert tokens == expected and text == "The capital of France is Paris."
