"""Decoders that do not use the usual cache. The judge is the model on one whole text."""

import pytest
import torch
from chatting import Chat

import torch_onnx_q
from folders import CALLS, agreements, from_the_sweep, pretrained
from measuring import sqnr
from support import File

pytestmark = [pytest.mark.libraries, pytest.mark.filterwarnings("ignore:.*no genai_config.json")]


@pytest.mark.parametrize("kind", ["minimax", "recurrent_gemma", "xlstm", "zamba"])
def test_a_loop_over_tokens_gives_each_padded_row_its_text_alone(kind, tmp_path):
    model = from_the_sweep(kind)
    attributes = [dict(vars(layer)) for layer in model.modules()]
    pretrained(model, tmp_path, "onnx")
    for before, layer in zip(attributes, model.modules()):
        assert all(vars(layer)[name] is value for name, value in before.items())
    assert min(agreements(tmp_path, model, CALLS)) > 80
    assert "MatMul" not in [node.op_type for node in File(tmp_path / "model.onnx").proto.graph.node]


def summing_model(memory):
    """A type that transformers lacks. Each token sees the sum of those so far, which `memory` says how to keep."""
    import transformers
    from architectures_sweep import quantized
    from transformers.modeling_outputs import CausalLMOutputWithPast

    class Config(transformers.PreTrainedConfig):
        model_type, vocab_size, num_hidden_layers = "summing", 100, 1

    class Summing(transformers.PreTrainedModel, transformers.GenerationMixin):
        def __init__(self, config):
            super().__init__(config)
            self.table, self.head = torch.nn.Embedding(100, 32), torch.nn.Linear(32, 100)

        def forward(self, input_ids, attention_mask=None, past_key_values=None, **_):
            x, cache = self.table(input_ids), past_key_values
            sums = x.cumsum(1)
            if memory == "a tuple":
                sums = sums + cache[0] if isinstance(cache, tuple) else sums
                cache = (sums[:, -1:],)
            elif memory != "none":
                cache = transformers.DynamicCache() if cache is None else cache
                keys, _ = cache.update(x[:, None], x[:, None], 0)
                if attention_mask is not None:
                    keys = keys * attention_mask[:, None, :, None]
                sums = sums + keys[:, 0].sum(1, keepdim=True) - x.sum(1, keepdim=True)
            if memory == "keys, and an attribute of the cache":
                sums = sums + torch.cat([getattr(cache, "last", x[:, :1] * 0), x[:, :-1]], 1)
                cache.last = x[:, -1:]
            return CausalLMOutputWithPast(logits=self.head(sums.tanh()), past_key_values=cache)

    torch.manual_seed(0)
    return quantized(Summing(Config()).eval(), ("head",))


@pytest.mark.parametrize(
    ("memory", "states"),
    [
        ("keys", ["0.key", "0.value"]),
        ("keys, and an attribute of the cache", ["own.tokens"]),
        ("a tuple", ["own.tokens"]),
        ("none", ["own.tokens"]),
    ],
)
def test_an_unknown_type_gets_the_usual_cache_only_if_that_holds_its_state(memory, states, tmp_path):
    pretrained(model := summing_model(memory), tmp_path, "onnx", verify=False)
    inputs = [each.name for each in File(tmp_path / "model.onnx").proto.graph.input]
    assert inputs[2:] == [f"past_key_values.{state}" for state in states]
    assert min(agreements(tmp_path, model, [[[5, 6, 7]], [[8]], [[9, 10]]])) > 80


def test_a_subclass_of_a_hybrid_keeps_the_usual_cache(tmp_path):
    model = from_the_sweep("lfm2_moe")
    model.__class__ = type("Mine", (type(model),), {"__module__": __name__})
    pretrained(model, tmp_path, "onnx", verify=False)
    inputs = [each.name for each in File(tmp_path / "model.onnx").proto.graph.input]
    assert {name.rpartition(".")[2] for name in inputs[2:]} == {"conv", "key", "value"}


def test_a_loop_over_tokens_keeps_to_a_sliding_window(tmp_path, monkeypatch):
    import tiny_models

    monkeypatch.setitem(tiny_models.BY_TYPE, "recurrent_gemma", {"attention_window_size": 6})
    pretrained(model := from_the_sweep("recurrent_gemma"), tmp_path)
    assert min(agreements(tmp_path, model, [CALLS[0][:2], [[7], [8]], [[9, 10, 11], [12, 13, 14]]])) > 80
    with pytest.raises(Exception, match="window"):
        list(agreements(tmp_path, model, CALLS))


@pytest.mark.parametrize("kind", ["openai-gpt", "xlm", "xlnet"])
def test_a_model_without_a_cache_generates_as_in_pytorch(kind, tmp_path):
    pretrained(model := from_the_sweep(kind, ("",)), tmp_path, "onnx")
    prompt = torch.tensor([CALLS[0][0]])
    settings = {"use_cache": False, "output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
    settings |= {"use_mems": False} if kind == "xlnet" else {}
    expected, chat, new = model.generate(prompt, max_new_tokens=4, **settings), Chat(tmp_path), prompt
    for logits in expected.logits:
        assert sqnr(logits.numpy(), chat.say(new.numpy())) > 80
        new = logits.argmax(-1, keepdim=True)
    assert [state.tolist() for state in chat.state.values()] == [expected.sequences[:, :-1].tolist()]
    with pytest.raises(Exception, match="takes no padding"):
        Chat(tmp_path).say([[0, 5, 6]])


def test_the_loss_of_a_model_that_fills_in_is_that_of_its_own_predictions(tmp_path):
    import transformers

    from vision_language import letters

    torch.manual_seed(0)
    config = transformers.XLMConfig(vocab_size=288, emb_dim=64, n_layers=1, n_heads=2)
    model, samples = transformers.XLMWithLMHeadModel(config).eval(), ["The cat sat on the mat."]
    loss = pretrained(model, tmp_path, "onnx", quantize="int8", tokenizer=letters(), samples=samples).loss
    assert loss.kl_divergence < 1e-4


@pytest.mark.parametrize("kind", ["xlstm", "openai-gpt"])
def test_a_browser_gets_a_refusal(kind, tmp_path):
    with pytest.raises(torch_onnx_q.ExportError, match="keeps its state"):
        pretrained(from_the_sweep(kind), tmp_path / "out", "web")
