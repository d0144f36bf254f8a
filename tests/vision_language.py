"""Small random models that see, with their processors."""

import numpy as np
import torch

TEXT = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 32, "initializer_range": 0.1}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 2048, "vocab_size": 288}
TEXT |= {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}
VISION |= {"image_size": 64, "initializer_range": 0.1}
QWEN = {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64, "patch_size": 8}
QWEN |= {"num_position_embeddings": 16, "initializer_range": 0.1}
AXES = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5], "partial_rotary_factor": 1.0}
DELTA = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 1, "linear_num_value_heads": 2}
DELTA |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
SPECIAL = [
    *("<pad>", "<eos>", "<bos>", "<start_of_image>", "<image_soft_token>", "<end_of_image>", "<|vision_start|>"),
    *("<|image_pad|>", "<|vision_end|>", "<|video_pad|>", "[IMG]", "[IMG_BREAK]", "[IMG_END]", "[INST]", "<image>"),
    *("<fake_token_around_image>", "<end_of_utterance>", "<global-img>"),
]
AROUND_TILES = [
    *("<im_patch>", "<im_col>", "<im_start>", "<low_res_im_start>", "<frame_start>", "<im_end>", "<frame_end>"),
    *("<im_low>", "<|image|>"),
]
QWEN_TOKENS = {"vision_start_token_id": 6, "image_token_id": 7, "vision_end_token_id": 8, "video_token_id": 9}
MARKS = {"gemma3": "<start_of_image>", "idefics3": "<image>", "llava_next": "<image>", "mistral3": "[IMG]"}
MARKS |= {"minicpmv4_6": "<image>", "molmo2": "<|image|>", "ovis2_5": "<image>", "paligemma": "<image>"}
BOUNDS = {"image_start_token": "<im_start>", "image_end_token": "<im_end>"}
BOUNDS |= {"image_token": "<image>", "video_token": "<|video_pad|>"}
NAMED_TOKENS = {
    "gemma3": {"boi_token": SPECIAL[3], "image_token": SPECIAL[4], "eoi_token": SPECIAL[5]},
    "minicpmv4_6": BOUNDS
    | {"slice_start_token": "[IMG]", "slice_end_token": "[IMG_END]"}
    | {"image_id_start_token": "<frame_start>", "image_id_end_token": "<frame_end>"},
    "ovis2_5": BOUNDS | {"video_start_token": "<frame_start>", "video_end_token": "<frame_end>"},
}
TILES = [[16, 32], [32, 16], [32, 32], [48, 16], [16, 48]]
CONFIGS = {
    "gemma3": {
        "text_config": TEXT | {"sliding_window": 300, "layer_types": ["sliding_attention", "full_attention"]},
        "vision_config": VISION,
        "image_token_index": 4,
    },
    "idefics3": {"text_config": TEXT | {"model_type": "llama"}, "vision_config": VISION, "image_token_id": 14}
    | {"scale_factor": 8},
    "mistral3": {"text_config": TEXT | {"model_type": "mistral"}, "image_token_index": 10}
    | {"vision_config": VISION | {"model_type": "pixtral", "head_dim": 16}},
    "llava_next": {"text_config": TEXT | {"model_type": "llama"}, "image_token_index": 14, "vision_feature_layer": -1}
    | {"vision_config": VISION | {"model_type": "clip_vision_model", "image_size": 16}, "image_grid_pinpoints": TILES},
    "minicpmv4_6": {"text_config": TEXT | {"model_type": "qwen3"}, "image_token_id": 14, "insert_layer_id": 0}
    | {"vision_config": VISION | {"image_size": 56, "num_hidden_layers": 2}},
    "molmo2": {"text_config": TEXT, "vision_config": VISION | {"image_size": [48, 48], "num_key_value_heads": 2}}
    | {"adapter_config": VISION | {"vision_feature_layer": [0], "text_hidden_size": 64, "num_key_value_heads": 2}}
    | {"image_patch_id": 18, "image_start_token_id": 20, "image_end_token_id": 23},
    "ovis2_5": {"text_config": TEXT, "vision_config": VISION | {"vocab_size": 32, "window_size": 16}}
    | {"image_token_id": 14, "video_token_id": 9, "image_start_token_id": 20, "image_end_token_id": 23},
    "qwen2_5_vl": {"text_config": TEXT | {"rope_parameters": AXES}, **QWEN_TOKENS}
    | {"vision_config": QWEN | {"window_size": 32, "fullatt_block_indexes": [1]}},
    "qwen3_vl": {"text_config": TEXT | {"rope_parameters": AXES}, **QWEN_TOKENS}
    | {"vision_config": QWEN | {"deepstack_visual_indexes": [0]}},
    "qwen3_5": {"text_config": TEXT | DELTA | {"rope_parameters": AXES}, "vision_config": QWEN, **QWEN_TOKENS},
}
# Their processors take no prompt without a picture, or none with several.
WITH_ONE_PICTURE = {
    "blip-2": {"text_config": TEXT | {"model_type": "llama"}, "vision_config": VISION, "image_token_index": 14}
    | {"qformer_config": VISION | {"encoder_hidden_size": 32}, "num_query_tokens": 4},
    "paligemma": {"text_config": TEXT, "vision_config": VISION | {"image_size": 16}, "image_token_index": 14}
    | {"projection_dim": 64},
}


def processor_of(kind):
    import tokenizers
    import transformers as hf

    special = SPECIAL + AROUND_TILES if kind in ("minicpmv4_6", "molmo2", "ovis2_5") else SPECIAL
    vocabulary = {
        token: n for n, token in enumerate([*special, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())])
    }
    marks = NAMED_TOKENS.get(kind, {})
    ends = {"unk_token": "<eos>", "bos_token": "<bos>", "eos_token": "<eos>"}
    tokenizer = hf.GPT2Tokenizer(vocabulary, [], **ends, pad_token="<pad>", padding_side="left", **marks)
    tokenizer.add_tokens(special, special_tokens=True)
    if kind == "gemma3":
        return hf.Gemma3Processor(hf.Gemma3ImageProcessor(size={"height": 64, "width": 64}), tokenizer)
    if kind == "blip-2":
        return hf.Blip2Processor(hf.BlipImageProcessor(size={"height": 64, "width": 64}), tokenizer, num_query_tokens=4)
    if kind == "paligemma":
        images = hf.SiglipImageProcessor(size={"height": 16, "width": 16})
        images.image_seq_length = 16
        return hf.PaliGemmaProcessor(images, tokenizer)
    if kind == "minicpmv4_6":
        images = hf.MiniCPMV4_6ImageProcessor(patch_size=4, scale_resolution=48, max_slice_nums=4)
        return hf.MiniCPMV4_6Processor(images, hf.MiniCPMV4_6VideoProcessor(), tokenizer)
    if kind == "molmo2":
        images = hf.Molmo2ImageProcessor(
            size={"height": 48, "width": 48}, patch_size=4, overlap_margins=[2, 2], max_crops=3
        )
        return hf.Molmo2Processor(images, hf.Molmo2VideoProcessor(), tokenizer)
    if kind == "ovis2_5":
        images = hf.Ovis2_5ImageProcessor(patch_size=4, size={"shortest_edge": 256, "longest_edge": 64 * 64})
        return hf.Ovis2_5Processor(images, tokenizer, hf.Ovis2_5VideoProcessor())
    if kind == "idefics3":
        images = hf.Idefics3ImageProcessor(size={"longest_edge": 128}, max_image_size={"longest_edge": 64})
        return hf.Idefics3Processor(images, tokenizer, image_seq_len=4)
    if kind == "llava_next":
        images = hf.LlavaNextImageProcessor(size={"shortest_edge": 16}, crop_size=16, image_grid_pinpoints=TILES)
        settings = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
        return hf.LlavaNextProcessor(images, tokenizer, patch_size=4, **settings)
    if kind == "mistral3":
        images = hf.PixtralImageProcessor(size={"longest_edge": 64}, patch_size=4)
        return hf.PixtralProcessor(images, tokenizer, patch_size=4, spatial_merge_size=2)
    images = hf.Qwen2VLImageProcessor(patch_size=8, size={"shortest_edge": 256, "longest_edge": 128 * 128})
    if kind == "qwen2_5_vl":
        return hf.Qwen2_5_VLProcessor(images, tokenizer, hf.Qwen2VLVideoProcessor())
    return hf.Qwen3VLProcessor(images, tokenizer, hf.Qwen3VLVideoProcessor())


def model_of(kind):
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **(CONFIGS | WITH_ONE_PICTURE)[kind])
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()
    for parameter in model.parameters():
        if not parameter.any():  # Gemma's projection starts as zeros, which would hide each picture.
            parameter.data.normal_(std=0.1)
    return model


def picture(height, width):
    import PIL.Image

    coarse = np.random.default_rng([height, width]).integers(0, 256, (4, 4, 3), np.uint8)
    return PIL.Image.fromarray(coarse).resize((width, height))


def text_with(kind, count):
    return "See " + f"{MARKS.get(kind, '<|vision_start|><|image_pad|><|vision_end|>')} and " * count + "say."


def processed(kind, processor, *rows, side="left"):
    pictures = [[picture(*sides) for sides in row] for row in rows]
    texts = [text_with(kind, len(row)) for row in rows]
    return processor(
        text=texts, images=pictures if any(rows) else None, padding=True, padding_side=side, return_tensors="pt"
    )


def letters():
    """A tokenizer with a token for each byte."""
    return processor_of("qwen3_vl").tokenizer
