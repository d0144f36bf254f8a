"""Streaming models, which keep state in attributes."""

import collections
import copy
import itertools
import json
import random
import types

import numpy as np
import onnx
import pytest
import torch
from torch import Tensor, nn

import torch_onnx_q
import zoo
from measuring import sqnr
from streaming import VoiceDetector
from support import File, Net, archived, arrays, axes, dynamic, exported
from torch_onnx_q import ExportError


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head, self.hidden = nn.LSTM(8, 16, batch_first=True), nn.Linear(16, 4), None

    def forward(self, x):
        y, self.hidden = self.lstm(x, self.hidden)
        return self.head(y)


class InPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 8)
        self.register_buffer("level", torch.linspace(0, 1, 8))
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, x):
        self.level.mul_(0.5).add_(self.fc(x).mean((0, 1)))
        self.calls += 1
        return x * self.level + self.calls


class Growing(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.past = nn.Linear(8, 8), None

    def forward(self, x):
        self.past = self.fc(x) if self.past is None else torch.cat([self.past, self.fc(x)], 1)
        return x + self.past.mean(1, keepdim=True)


class Flagged(nn.Module):
    """Its state is only the last input, in a helper, and a flag starts it."""

    def __init__(self):
        super().__init__()
        self.fc, self.memory, self.has_started = nn.Linear(8, 8), types.SimpleNamespace(last=None), False

    def forward(self, x):
        if not self.has_started:
            self.memory.last, self.has_started = x.new_zeros(x.shape[0], 1, 8), True
        y, self.memory.last = self.fc(x - self.memory.last), x[:, -1:]
        return y


class Delayed(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.line = nn.Linear(8, 8), collections.deque([torch.zeros(8) for _ in range(5)], maxlen=5)

    def forward(self, x):
        y = self.fc(x + self.line[0])
        self.line.append(x.mean((0, 1)))
        return y


class Shifting(nn.Module):
    """The last of its attributes changes only in the sixth call."""

    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 8)
        for n in range(6):
            setattr(self, f"tap{n}", torch.zeros(8))

    def forward(self, x):
        y = self.fc(x + self.tap5)
        for n in range(5, -1, -1):
            setattr(self, f"tap{n}", getattr(self, f"tap{n - 1}") if n else x.mean((0, 1)))
        return y


class Peak(nn.Module):
    """It sets its state in a branch on values."""

    def __init__(self):
        super().__init__()
        self.fc, self.peak = nn.Linear(8, 8), torch.tensor(0.5)

    def forward(self, x: Tensor):
        if x.max() > self.peak:
            self.peak = x.max()
        return self.fc(x / self.peak)


def nested(kind):
    return dynamic(nn.Sequential(kind()))


MODELS = {
    "recurrent": (lambda: dynamic(Recurrent()), ["hidden.0", "hidden.1"]),
    "float": (lambda: Recurrent().eval(), ["hidden.0", "hidden.1"]),
    "in_place": (lambda: nested(InPlace), ["0.level", "0.calls"]),
    "in_place_archive": (lambda: archived(nested(InPlace)), ["0.calls", "0.level"]),
    "growing": (lambda: dynamic(Growing()), ["past"]),
    "flagged": (lambda: nested(Flagged), ["0.memory.last"]),
    "delayed": (lambda: dynamic(Delayed()), [f"line.{n}" for n in range(5)]),
    "shifting": (lambda: dynamic(Shifting()), [f"tap{n}" for n in range(6)]),
    "detector": (lambda: dynamic(VoiceDetector()), ["_state", "_context"]),
    "detector_archive": (lambda: archived(dynamic(VoiceDetector())), ["_context", "_state"]),
    "peak_archive": (lambda: archived(dynamic(Peak())), ["peak"]),
}


def first_state(file, **sizes):
    """As docs/applications.md says to."""
    entries = json.loads(file.session.get_modelmeta().custom_metadata_map["pkg.torch_onnx_q.state"])
    return [np.full([sizes.get(n, n) for n in each["shape"]], each["first"], each["dtype"]) for each in entries]


def streamed(file, chunks):
    state, outputs = first_state(file, batch=len(chunks[0])), []
    for chunk in chunks:
        y, *state = file(chunk, *map(torch.from_numpy, state))
        outputs.append(y)
    return outputs


def with_state(model, x, path, **settings):
    with torch_onnx_q.options(expose_state=True):
        torch_onnx_q.export(model, (x,), path, verbose=False, verify=True, **settings)
    return File(path, model)


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("example_batch, batch", [(2, 2), (1, 3)])
@pytest.mark.parametrize("name", MODELS)
def test_a_stream_gives_what_pytorch_gives(name, example_batch, batch, path):
    build, names = MODELS[name]
    model, x = build(), torch.randn(example_batch, 4, 8)
    open_axes = {"dynamic_axes": {"x": {0: "batch", 1: "time"}}} if batch != example_batch else {}
    file = with_state(model, x, path, input_names=["x"], output_names=["y"], **open_axes)
    assert [value.name for value in file.session.get_inputs()] == ["x", *names]
    assert [value.name for value in file.session.get_outputs()] == ["y", *(f"{name}_next" for name in names)]
    assert (result := torch_onnx_q.verify(model, path, [(x,), (x.flip(1),)])).ok, result
    assert bool(result.layers) == (name != "float")
    chunks = [torch.randn(batch, 3 + n % 2 if open_axes else 4, 8) * (1 + n % 3) for n in range(8)]
    with torch.no_grad():  # It starts afresh only if the export and both verifications have left it alone.
        expected = arrays([model(chunk) for chunk in chunks])
    assert np.median(list(map(sqnr, expected, streamed(file, chunks)))) > 90


@pytest.mark.parametrize("name", [name for name in MODELS if "archive" not in name])
def test_without_the_option_python_state_is_refused_by_name(name):
    build, names = MODELS[name]
    attributes = "|".join(name.removesuffix(".0") for name in names)
    with pytest.raises(ExportError, match=rf"'({attributes})' is state.*expose_state=True"):
        exported(build(), torch.randn(2, 4, 8))


@pytest.mark.parametrize("name", ["recurrent", "float", "in_place"])
def test_an_explicit_false_freezes_it(name):
    model, x = MODELS[name][0](), torch.randn(2, 4, 8)
    with torch_onnx_q.options(expose_state=False):
        file = exported(model, x, verify=True)
    assert len(file.session.get_inputs()) == 1 and file.db(x) > 100


@pytest.mark.parametrize("name", ["in_place_archive", "detector_archive", "peak_archive"])
def test_without_the_option_an_archive_with_state_is_refused(name):
    build, names = MODELS[name]
    with pytest.raises(ExportError, match=f"'{names[0]}' is state .*expose_state=True"):
        exported(build(), torch.randn(2, 4, 8))


class Caching(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.table, self.has_warned = nn.Linear(8, 8), torch.zeros(0), False

    def forward(self, x: Tensor):
        if not self.has_warned:
            self.has_warned = True
        if self.table.numel() == 0:
            self.table = torch.arange(8).sin()
        return self.fc(x + self.table)


@pytest.mark.parametrize("expose_state", [None, True])
@pytest.mark.parametrize("form", [lambda model: model, archived])
def test_a_cache_needs_no_option_and_is_no_input(form, expose_state):
    model = form(dynamic(Caching()))
    with torch_onnx_q.options(expose_state=expose_state):
        file = exported(model, x := torch.randn(2, 8), verify=True, **axes(0))
    assert not model.has_warned and not model.table.numel()
    assert len(file.session.get_inputs()) == 1 and file.db(x) > 100


class Unmoved(nn.Module):
    """Silence and the token 0 leave its state as it is."""

    def __init__(self):
        super().__init__()
        self.fc, self.context, self.peak = nn.Linear(8, 8), torch.zeros(1, 4), torch.full((1,), 3.0)
        self.token = torch.zeros(1, dtype=torch.int64)

    def forward(self, x: Tensor, token: Tensor):
        self.peak = torch.maximum(self.peak, x.abs().max())
        y = self.fc(torch.cat([self.context, x], 1) / self.peak) + self.token
        self.context, self.token = x, token
        return y


@pytest.mark.parametrize("form", [lambda model: model, archived])
def test_state_that_the_example_does_not_move_is_found(form):
    model, silence = form(dynamic(Unmoved())), (torch.zeros(1, 4), torch.zeros(1, dtype=torch.int64))
    with pytest.raises(ExportError, match="expose_state"):
        exported(model, *silence)
    with torch_onnx_q.options(expose_state=True):
        file = exported(model, *silence, verify=True)
    state = first_state(file)
    assert len(state) == 3 and file.session.get_inputs()[0].name == "x"
    for n in (9, 1, 2):
        chunk = torch.randn(1, 4) * n, torch.tensor([n])
        y, *state = file(*chunk, *map(torch.from_numpy, state))
        assert sqnr(arrays(model(*chunk))[0], y) > 90


class Smoother:
    def __init__(self):
        self.inner = types.SimpleNamespace(level=torch.zeros(2, 8))

    def __call__(self, x):
        self.inner.level = 0.5 * self.inner.level + x
        return self.inner.level


def test_state_in_a_list_of_helpers_with_helpers(path):
    stages, x = [Smoother(), Smoother()], torch.randn(2, 8)
    model = dynamic(Net(lambda m, x: m.stages[1](m.fc(m.stages[0](x))), fc=nn.Linear(8, 8), stages=stages))
    with pytest.raises(ExportError, match=r"'stages\.0\.inner\.level' is state"):
        exported(model, x)
    file = with_state(model, x, path)
    assert [value.name for value in file.session.get_inputs()][1:] == [f"stages.{n}.inner.level" for n in (0, 1)]
    assert not any(stage.inner.level.any() for stage in model.stages)
    assert min(map(sqnr, arrays([model(x) for _ in range(3)]), streamed(file, [x] * 3))) > 90


def test_a_parameter_that_is_state_is_refused():
    model = dynamic(Net(lambda m, x: m.level.copy_(m.level / 2 + m.fc(x)) * 1, fc=nn.Linear(8, 8)))
    model.level = nn.Parameter(torch.zeros(2, 8), requires_grad=False)
    with pytest.raises(ExportError, match="'level' is state"):
        exported(model, torch.randn(2, 8))
    assert not model.level.any()


def test_what_is_only_written_gets_no_warning():
    def forward(m, x):
        m.calls, m.features = m.calls + 1, m.fc(x)
        m.log.append(m.features)
        return m.features.relu()

    model = dynamic(Net(forward, fc=nn.Linear(8, 8), calls=0, log=[]))
    assert exported(model, x := torch.randn(2, 8)).db(x) > 100 and model.calls == len(model.log) == 1


def counting(m, x):
    m.offset += x.shape[0]
    return m.fc(x + m.offset)


def warming_up(m, x):
    m.offset += 1
    return m.fc(x) * (m.offset > 100)


def in_an_array(m, x):
    m.array = m.array + 1
    return m.fc(x + float(m.array[0]))


def in_an_array_in_place(m, x):
    m.array += 1
    return m.fc(x + torch.from_numpy(m.array).float())


CALLS = itertools.count()


def in_a_global(m, x):
    return m.fc(x + next(CALLS))


def starting_from_the_input(m, x):
    m.mean = x if m.mean is None else 0.9 * m.mean + 0.1 * x
    return m.fc(m.mean)


@pytest.mark.parametrize(
    "forward, message",
    [
        (counting, "'offset' keeps changing.*no tensor"),
        (warming_up, "'offset' keeps changing.*no tensor"),
        (in_an_array, "'array' keeps changing.*no tensor"),
        (in_an_array_in_place, "'array' keeps changing.*no tensor"),
        (in_a_global, "remembers something between calls outside"),
        (starting_from_the_input, "No first value of 'mean'"),
    ],
)
def test_state_that_inputs_cannot_stand_for_is_refused_by_name(forward, message, path):
    with pytest.raises(ExportError, match=message):
        with_state(
            dynamic(Net(forward, fc=nn.Linear(8, 8), offset=0, mean=None, array=np.zeros(1))), torch.randn(2, 8), path
        )


@pytest.mark.parametrize("forward", [in_an_array, in_an_array_in_place])
def test_state_in_an_array_is_refused_and_stays_as_it_was(forward):
    model, x = dynamic(Net(forward, fc=nn.Linear(8, 8), array=np.zeros(1))), torch.randn(2, 8)
    with pytest.raises(ExportError, match="'array' is state"):
        exported(model, x)
    assert not model.array.any()


TOTAL, STEPS = torch.zeros(8), 0


def in_a_global_tensor(m, x):
    global TOTAL
    TOTAL = TOTAL + x.mean(0)
    return m.fc(x + TOTAL)


def in_a_global_count(m, x):
    global STEPS
    STEPS += 1
    return m.fc(x) * (STEPS % 1000 > 0)


class InItsClass(nn.Module):
    peak = torch.ones(())

    def forward(self, x):
        InItsClass.peak = torch.maximum(self.peak, x.max())
        return x / self.peak


OUTSIDE = types.SimpleNamespace(previous=None, calls=0)


class Memory:
    held = None


def in_a_global_object(m, x):
    y, OUTSIDE.previous = x if OUTSIDE.previous is None else x + OUTSIDE.previous, x
    return m.fc(y)


def in_another_class(m, x):
    y, Memory.held = x if Memory.held is None else x + Memory.held, x
    return m.fc(y)


def in_a_default(m, x, kept=[None]):  # noqa: B006
    y, kept[0] = x if kept[0] is None else x + kept[0], x
    return m.fc(y)


def test_a_count_in_a_global_object_is_no_state_and_is_not_overwritten():
    def forward(m, x):
        OUTSIDE.calls += 1
        return m.fc(x)

    assert exported(dynamic(Net(forward, fc=nn.Linear(8, 8))), x := torch.randn(2, 8)).db(x) > 100
    assert OUTSIDE.calls < 100


def in_a_closure():
    last = torch.zeros(8)

    def forward(m, x):
        nonlocal last
        y, last = m.fc(x - last), x[-1]
        return y

    return forward


@pytest.mark.parametrize("quantize", [dynamic, lambda model: model])
@pytest.mark.parametrize(
    "forward, name",
    [
        (in_a_global_tensor, "TOTAL"),
        (in_a_global_count, "STEPS"),
        (lambda m, x: m.fc(m.part(x)), "peak"),
        (in_a_closure(), "last"),
        (in_a_global_object, "previous"),
        (in_another_class, "held"),
        (in_a_default, "in_a_default"),
        (lambda m, x: m.fc(x) * (next(CALLS) % 8 == 7), "another result each time"),
        (in_a_global, "another result each time"),
        (warming_up, "offset"),
    ],
)
def test_state_anywhere_is_refused_and_stays_as_it_was(forward, name, quantize):
    model = quantize(Net(forward, fc=nn.Linear(8, 8), part=InItsClass(), offset=0).eval())
    with pytest.raises(ExportError, match=f"{name}.*expose_state"):
        exported(model, torch.randn(2, 8))
    assert not TOTAL.any() and STEPS == 0 and InItsClass.peak == 1
    assert OUTSIDE.previous is None and Memory.held is None


def test_a_buffer_that_each_call_clamps_or_that_only_counts_is_no_state():
    def forward(m, x):
        m.seen += x.sum()
        return m.fc(x * m.gain.clamp_(min=0.5))

    model = Net(forward, fc=nn.Linear(8, 8))
    model.register_buffer("gain", torch.rand(8))
    model.register_buffer("seen", torch.zeros(()))
    assert exported(dynamic(model), x := torch.randn(2, 8)).db(x) > 100


@pytest.mark.parametrize("quantize", [dynamic, lambda model: model])
@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: random.random() > 0.5])
def test_a_result_that_depends_on_pythons_random_numbers_is_refused(draw, quantize):
    model = quantize(Net(lambda m, x: m.fc(x) * (1 + draw()), fc=nn.Linear(8, 8)).eval())
    with torch_onnx_q.options(expose_state=False), pytest.raises(ExportError, match="random numbers"):
        exported(model, torch.randn(2, 8))


def test_a_generator_of_the_models_own_is_refused():
    model = Net(lambda m, x: x * (2 if m.generator.random() < 0.3 else 1), generator=random.Random(0))
    with pytest.raises(ExportError, match="random numbers"):
        exported(model, torch.randn(2, 8))


def test_draws_that_decide_nothing_and_pytorchs_own_noise_are_kept():
    def forward(m, x):
        skips = random.random() < 0.5 and m.training
        return x if skips else m.fc(x), torch.randn_like(x)

    file = exported(dynamic(Net(forward, fc=nn.Linear(8, 8))), x := torch.randn(2, 8))
    assert sqnr(*file.pairs(x)[0]) > 100 and file.operators["RandomNormalLike"] == 1


@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.parametrize("quantize", [dynamic, lambda model: model])
def test_arrays_that_each_call_fills_are_no_state(quantize, dynamo):
    def forward(m, x):
        m.window, m.gains[:], m.shifts[0][:] = np.hanning(8).astype(np.float32), np.arange(8), 3
        return m.fc(x * torch.from_numpy(m.window) * m.shared + torch.as_tensor(m.shifts[0]))

    gains, shifts, x = np.zeros(8, np.float32), [np.zeros(8, np.float32)], torch.randn(2, 8)
    model = quantize(Net(forward, fc=nn.Linear(8, 8), window=None, names=np.array(["a", None])))
    model.gains, model.shared, model.shifts = gains, torch.from_numpy(gains), shifts
    file = exported(model, x, dynamo=dynamo)
    with torch_onnx_q.options(expose_state=True):
        assert len(exported(model, x).session.get_inputs()) == 1
    assert model.window is None and not gains.any() and not shifts[0].any()
    assert file.db(x) > 100


def test_verify_finds_a_wrong_first_value_and_a_wrong_next_state(path):
    model, x = dynamic(Recurrent()), torch.randn(2, 4, 8)
    right = with_state(model, x, path).proto
    wrong_start, swapped = copy.deepcopy(right), copy.deepcopy(right)
    entry = next(entry for entry in wrong_start.metadata_props if entry.key.endswith(".state"))
    entry.value = entry.value.replace('"first": 0.0', '"first": 0.01')
    assert "first value of 'hidden.0'" in torch_onnx_q.verify(model, wrong_start, [(x,)]).problems[0]
    swapped.graph.output.append(swapped.graph.output.pop(1))
    onnx.checker.check_model(swapped)
    assert not torch_onnx_q.verify(model, swapped, [(x,)]).ok


def test_verify_starts_again_where_the_batch_changes(path):
    model = archived(dynamic(VoiceDetector()))
    with_state(model, torch.randn(2, 4, 8), path, **axes(0))
    result = torch_onnx_q.verify(model, path, [(torch.randn(batch, 4, 8),) for batch in (2, 2, 1, 1, 5)])
    assert result.ok and "5 calls were compared in a row" in str(result), result


def test_the_buffers_of_a_pt2e_program_are_state(path):
    model = zoo.pt2e(InPlace(), x := torch.randn(2, 4, 8), zoo.quantizer("x86"))
    program = torch.export.export(model, (x,))
    file = with_state(program, x, path)
    with torch.no_grad():
        expected = arrays([model(x * n) for n in range(3)])
    assert min(map(sqnr, expected, streamed(file, [x * n for n in range(3)]))) > 60
