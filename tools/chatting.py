"""Runs a folder in plain ONNX Runtime, as the manual shows. It may have vision and embedding graphs."""

import pathlib

import numpy as np
import onnxruntime

_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(int64)": np.int64}


def _empty(value: onnxruntime.NodeArg, rows: int) -> np.ndarray:
    sizes = [size if isinstance(size, int) else rows * (size == "batch_size") for size in value.shape]
    return np.zeros(sizes, _TYPES[value.type])


def _run(session: onnxruntime.InferenceSession, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    results = session.run(None, {each.name: np.asarray(arrays[each.name]) for each in session.get_inputs()})
    return dict(zip((each.name for each in session.get_outputs()), results))


class Chat:
    """Calls a folder's files again and again, with the state that they have returned."""

    def __init__(self, folder: pathlib.Path, rows: int = 1) -> None:
        self.sessions = {path.stem: onnxruntime.InferenceSession(path) for path in folder.glob("*.onnx")}
        past = (each for each in self.sessions["model"].get_inputs() if each.name.startswith("past_key_values"))
        self.state = {each.name: _empty(each, rows) for each in past}
        self.mask, self.shift = np.zeros((rows, 0), np.int64), 0

    def say(self, tokens: object, mask: object = None, pixels: dict[str, np.ndarray] | None = None) -> np.ndarray:
        """Return the logits of each row's last token. Without a mask, a 0 is padding."""
        feeds = {"input_ids": np.array(tokens)}
        mask = feeds["input_ids"] != 0 if mask is None else np.asarray(mask)
        self.mask = np.concatenate([self.mask, mask], 1)
        if embedding := self.sessions.get("embedding"):
            none = {"image_features": _empty(embedding.get_inputs()[1], 0)}
            feeds = _run(embedding, feeds | (_run(self.sessions["vision"], pixels) if pixels else none))
        if "rope_deltas" in feeds:
            counts = self.mask.cumsum(1)[:, -mask.shape[1] :] - 1
            feeds["position_ids"] = counts + self.shift + feeds["position_offsets"]
            self.shift += feeds["rope_deltas"]
        logits, *state = _run(self.sessions["model"], {**feeds, "attention_mask": self.mask, **self.state}).values()
        self.state = dict(zip(self.state, state))
        last = mask.cumsum(1).argmax(1) if logits.shape[1] > 1 else np.zeros(len(logits), int)
        return logits[np.arange(len(logits)), last]
