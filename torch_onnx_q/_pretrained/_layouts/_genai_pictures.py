"""This is onnxruntime-genai's layout for a vision-language model. That library knows a fixed list of processors."""

import json
import pathlib
from collections.abc import Callable, Sequence

from transformers import BaseImageProcessor, PreTrainedConfig, PreTrainedModel

from torch_onnx_q._arguments._graph_spec import Stage
from torch_onnx_q._findings import Findings
from torch_onnx_q._pretrained._layouts._genai import write_genai_config
from torch_onnx_q._pretrained._layouts._layout import Layout, OnnxFile, Written
from torch_onnx_q._pretrained._processor import Processor
from torch_onnx_q._pretrained._sharing import read_weights_from

Step = tuple[str, dict[str, object]]  # An operation of onnxruntime-extensions, and its attributes.
_NAMES = {Stage.VISION: "vision.onnx", Stage.EMBEDDING: "embedding.onnx", Stage.DECODER: "model.onnx"}
_STEPS_FILE = "genai_processor_config.json"  # Its usual name is that of a file of transformers.
_INTERPOLATIONS = ("NEAREST", "LANCZOS", "LINEAR", "CUBIC")  # By their numbers in Pillow.
_CHANNELS_FIRST: Step = ("Permute3D", {"dims": [2, 0, 1]})
_UNKNOWN = "onnxruntime-genai does not know the model type '{}', so call the three files in ONNX Runtime."


def _of_gemma(images: BaseImageProcessor, config: PreTrainedConfig) -> list[Step]:
    size = {"height": images.size["height"], "width": images.size["width"], "keep_aspect_ratio": 0}
    return [*_resized(images, size), _CHANNELS_FIRST]


def _of_qwen(images: BaseImageProcessor, config: PreTrainedConfig) -> list[Step]:
    sizes = _patch_sizes(config)
    areas = {"min_pixels": images.size["shortest_edge"], "max_pixels": images.size["longest_edge"]}
    patches: Step = ("PatchImage", {**sizes, "temporal_patch_size": images.temporal_patch_size})
    return [*_resized(images, {"smart_resize": 1, **areas, **sizes}), patches]


def _of_pixtral(images: BaseImageProcessor, config: PreTrainedConfig) -> list[Step]:
    sizes = _patch_sizes(config)
    areas = {
        "min_pixels": (sizes["patch_size"] * sizes["merge_size"]) ** 2,
        "max_pixels": images.size["longest_edge"] ** 2,
    }
    return [*_resized(images, {"smart_resize": 1, **areas, **sizes}), _CHANNELS_FIRST, ("PixtralImageSizes", {})]


def _resized(images: BaseImageProcessor, size: dict[str, object]) -> list[Step]:
    return [
        ("DecodeImage", {"color_space": "RGB"}),
        ("Resize", {"interpolation": _INTERPOLATIONS[int(images.resample)], **size}),
        ("Rescale", {"rescale_factor": float(images.rescale_factor if images.do_rescale else 1)}),
        ("Normalize", {"mean": list(map(float, images.image_mean)), "std": list(map(float, images.image_std))}),
    ]


def _patch_sizes(config: PreTrainedConfig) -> dict[str, int]:
    merge = getattr(config.vision_config, "spatial_merge_size", None) or getattr(config, "spatial_merge_size", 1)
    return {"patch_size": config.vision_config.patch_size, "merge_size": merge}


# By the type in transformers: the type in onnxruntime-genai, and how that prepares a picture.
_TYPES: dict[str, tuple[str, Callable[[BaseImageProcessor, PreTrainedConfig], list[Step]]]] = {
    "gemma3": ("gemma3", _of_gemma),
    "mistral3": ("mistral3", _of_pixtral),
    "qwen2_vl": ("qwen2_5_vl", _of_qwen),
    "qwen2_5_vl": ("qwen2_5_vl", _of_qwen),
    "qwen3_vl": ("qwen3_vl", _of_qwen),
    "qwen3_vl_moe": ("qwen3_vl", _of_qwen),
    "qwen3_5": ("qwen3_5", _of_qwen),
    "qwen3_5_moe": ("qwen3_5", _of_qwen),
}


class GenaiWithPictures(Layout):
    def applies(self) -> bool:
        return [graph.stage for graph in self.graphs] == list(_NAMES)

    def files(self) -> list[OnnxFile]:
        loops = self.capabilities.loads_merged_graphs
        return [
            OnnxFile(_NAMES[graph.stage], [graph], external_data=True, loops=loops and graph.stage is Stage.VISION)
            for graph in self.graphs
        ]

    def write_configs(
        self,
        folder: pathlib.Path,
        model: PreTrainedModel,
        processor: Processor,
        written: Sequence[Written],
        findings: Findings,
    ) -> None:
        config, (vision, embedding, _) = model.config, self.graphs
        read_weights_from([folder / _NAMES[Stage.DECODER]], folder / _NAMES[Stage.EMBEDDING])
        if config.model_type not in _TYPES:
            findings.note(_UNKNOWN.format(config.model_type))
            return
        (kind, steps_of), sizes = _TYPES[config.model_type], _patch_sizes(config)
        tokens = ("image_token_id", "video_token_id", "vision_start_token_id")
        more = {
            "type": kind,
            **{name: getattr(config, name) for name in tokens if hasattr(config, name)},
            "vision": {
                "filename": _NAMES[Stage.VISION],
                "config_filename": _STEPS_FILE,
                "patch_size": sizes["patch_size"],
                "spatial_merge_size": sizes["merge_size"],
                "inputs": {name: name for name in vision.inputs},
                "outputs": {"image_features": vision.outputs[0]},
            },
            "embedding": {
                "filename": _NAMES[Stage.EMBEDDING],
                "inputs": {name: name for name in embedding.inputs},
                "outputs": {"inputs_embeds": embedding.outputs[0]},
            },
        }
        write_genai_config(folder, model, written[-1], findings, more)
        if processor.own is not None:
            steps = steps_of(processor.own.image_processor, config)
            transforms = [{"operation": {"name": name, "type": name, "attrs": each}} for name, each in steps]
            text = json.dumps({"processor": {"name": kind, "transforms": transforms}}, indent=2)
            (folder / _STEPS_FILE).write_text(text, encoding="utf-8")
