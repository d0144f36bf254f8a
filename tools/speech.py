"""Makes speech with a voice of Piper, and transcribes it with a Whisper folder in onnxruntime-genai."""

import json
import pathlib
import wave

import numpy as np
import onnxruntime
import torch


def spoken(phonemes: str) -> np.ndarray:
    """By Piper's voice that was trained on the public-domain LJ Speech data, at 16 kHz."""
    from huggingface_hub import hf_hub_download

    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    model, config = (hf_hub_download("rhasspy/piper-voices", name) for name in (voice, f"{voice}.json"))
    with open(config, encoding="utf-8") as file:
        numbers = json.load(file)["phoneme_id_map"]
    ids = np.array([[numbers[sign][0] for sign in "_".join(f"^{phonemes}$")]])
    feeds = {"input": ids, "input_lengths": np.array([ids.size]), "scales": np.float32([0, 1, 0])}
    sound = torch.from_numpy(onnxruntime.InferenceSession(model).run(None, feeds)[0]).reshape(1, 1, -1)
    return torch.nn.functional.interpolate(sound, scale_factor=16000 / 22050, mode="linear").flatten().numpy()


def transcribed(folder: pathlib.Path, sound: np.ndarray) -> str:
    import onnxruntime_genai as genai

    with wave.open(str(folder / "sound.wav"), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes((np.clip(sound, -1, 1) * 32767).astype(np.int16).tobytes())
    model = genai.Model(str(folder))
    processor, generator = model.create_multimodal_processor(), genai.Generator(model, genai.GeneratorParams(model))
    prompt = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
    generator.set_inputs(processor([prompt], audios=genai.Audios.open(str(folder / "sound.wav"))))
    while not generator.is_done():
        generator.generate_next_token()
    return processor.decode(generator.get_sequence(0)[4:])
