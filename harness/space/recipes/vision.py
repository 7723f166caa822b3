"""Vision encoders and vision-language models. `media` says what an image looks like to each."""

from collections.abc import Callable
from functools import partial
from typing import Any

from harness.core.case import ATTENTION, Media
from harness.space.attention import rotary_pairs
from harness.space.fields import AUDIO, FIRST_TEXT_TOKEN, IMAGE, MEDIA_END, MEDIA_START
from harness.space.rules import choice, draw, follow, hold, layers, size


def media(*builds: Callable[[Any, int], Media]) -> Any:
    """Each `build(c, batch)` describes one image or clip for each row of the batch."""
    return choice(*(lambda c, build=build: partial(build, c) for build in builds))


def _pixels(tower: Any) -> list[int]:
    return [tower.get("num_channels") or tower.in_channels, tower.image_size, tower.image_size]


def _square_image(tokens: Callable[[Any], int], *tiles: int, sizes: bool = False) -> Any:
    def build(c: Any, batch: int) -> Media:
        tower = c.vision_config
        return Media(
            noise={"pixel_values": [batch, *tiles, *_pixels(tower)]},
            exact={"image_sizes": [[tower.image_size] * 2] * batch} if sizes else {},
            prompt=[IMAGE] * tokens(c),
        )

    return media(build)


def _patch_grid(c: Any, batch: int) -> Media:
    """Qwen-style input: a flat list of patches on a grid that merges to 1 x 2 tokens."""
    tower = c.vision_config
    merge = tower.get("spatial_merge_size") or tower.merge_size
    frames = tower.get("temporal_patch_size") or tower.patch_temporal
    return Media(
        noise={"pixel_values": [batch * 2 * merge**2, tower.get("in_channels", 3) * frames * tower.patch_size**2]},
        exact={"image_grid_thw": [[1, merge, 2 * merge]] * batch},
        prompt=[MEDIA_START, IMAGE, IMAGE, MEDIA_END],
        token_types="mm_token_type_ids" if tower.get("spatial_merge_size") else None,
    )


def _three_axes(c: Any) -> dict[str, Any]:
    third = rotary_pairs(c) // 3
    return {"mrope_section": [rotary_pairs(c) - 2 * third, third, third]}


def _clip_tokens(c: Any) -> int:
    return 4 + (c.vision_feature_select_strategy == "full")


def _positioned_patches(c: Any, batch: int) -> Media:
    """Gemma 4's input: patches with their positions, pooled to one token."""
    tower = c.vision_config
    side = tower.pooling_kernel_size
    unified = tower.get("mm_embed_dim") is not None
    positions = [[0, 0]] if unified else [[x, y] for y in range(side) for x in range(side)]
    width = 3 * (tower.patch_size * (side if unified else 1)) ** 2
    return Media(
        noise={"pixel_values": [batch, len(positions), width]},
        exact={"image_position_ids": [positions] * batch},
        prompt=[MEDIA_START, IMAGE, MEDIA_END],
        token_types="mm_token_type_ids",
    )


def _with_sound(image: Media, batch: int, frames: int) -> Media:
    """The image, then a clip that becomes two tokens."""
    return Media(
        noise=image.noise | {"input_features": [batch, frames, 8]},
        exact=image.exact | {"input_features_mask": [[True] * frames] * batch},
        prompt=[*image.prompt, AUDIO, AUDIO],
        token_types=image.token_types,
    )


def _gemma4_media(c: Any, batch: int) -> Media:
    has_tower = c.audio_config.get("audio_embed_dim") is None
    return _with_sound(_positioned_patches(c, batch), batch, 8 if has_tower else 2)


def _gemma3n_media(c: Any, batch: int) -> Media:
    return _with_sound(Media(noise={"pixel_values": [batch, 3, 8, 8]}, prompt=[IMAGE]), batch, 8)


def _encoder_image(c: Any, batch: int) -> Media:
    pixels = [batch, *_pixels(c.encoder.vision_config)]
    return Media(noise={"pixel_values": pixels}, prompt=[IMAGE] * c.encoder.mm_tokens_per_image)


def _quantised_image(c: Any, batch: int) -> Media:
    """Emu3 makes a token of each pixel, and one more at the end of each line."""
    pixels = [batch, c.vq_config.in_channels, 2, 2]
    return Media(noise={"pixel_values": pixels}, exact={"image_sizes": [[2, 2]] * batch}, prompt=[IMAGE] * 6)


_CODES = 4
_EMU3_TOKENS = {"<image>": IMAGE, "<|extra_200|>": MEDIA_END}
_EMU3_TOKENS |= {f"<|visual token {code:06}|>": FIRST_TEXT_TOKEN + code for code in range(_CODES)}
_TOWER_DEPTH = size(1, rare=[2])
_TOWER_ROPE = hold("the tower's two-axis RoPE has one form")

RECIPES: dict[str, dict[str, Any]] = {
    "vit deit": {"media": media(lambda c, batch: Media(noise={"pixel_values": [batch, *_pixels(c)]}))},
    "clip_vision_model siglip_vision_model idefics3_vision pixtral llama4_vision_model muse_glimmer_vision"
    " gemma4_vision": {"num_hidden_layers": _TOWER_DEPTH},
    "llava llava_next llava_onevision": {"vision_feature_layer": size(-1, -2, rare=[[-2, -1]])},
    "llava llava_next": {"image_seq_length": hold("read only by the processor")},
    "llava": {"media": _square_image(_clip_tokens)},
    "llava_next llava_onevision": {
        "image_grid_pinpoints": hold("one tile an image", [[8, 8]]),
        "vision_feature_select_strategy": hold("the patches must form a square"),
        "media": _square_image(lambda c: 10, 2, sizes=True),
    },
    "llava_onevision": {"vision_aspect_ratio": hold("one tile an image")},
    "gemma3": {"mm_tokens_per_image": size(4, 1), "media": _square_image(lambda c: c.mm_tokens_per_image)},
    "idefics3": {"scale_factor": size(2, 1), "media": _square_image(lambda c: 4 // c.scale_factor**2, 1)},
    "mistral3": {
        "vision_feature_layer": size(-1, -2),
        "vision_config": {"image_size": size(16)},
        "media": _square_image(lambda c: 16 // c.spatial_merge_size**2, sizes=True),
    },
    "llama4": {"media": _square_image(lambda c: 1)},
    "llama4_vision_model": {
        "pixel_shuffle_ratio": hold("fixes the number of image tokens"),
        "intermediate_size": follow(lambda c: 4 * c.hidden),
        "projector_input_dim": size(20, 8),
        "projector_output_dim": follow(lambda c: c.projector_input_dim),
        "vision_output_dim": follow(lambda c: c.projector_input_dim),
        "vision_feature_select_strategy": hold("HF supports only the default"),
    },
    "pixtral llama4_vision_model muse_glimmer_vision gemma4_vision qwen2_5_vl_vision qwen3_vl_vision"
    " qwen3_vl_moe_vision qwen3_5_vision qwen3_5_moe_vision glm4v_vision": {"rope_parameters": _TOWER_ROPE},
    "qwen2_5_vl qwen3_vl qwen3_vl_moe qwen3_5 qwen3_5_moe glm4v muse_glimmer": {"media": media(_patch_grid)},
    "qwen2_5_vl_text qwen3_vl_text qwen3_vl_moe_text qwen3_5_text qwen3_5_moe_text glm4v_text": {
        "rope_extra": choice(_three_axes)
    },
    "qwen2_5_vl_vision qwen3_vl_vision qwen3_vl_moe_vision qwen3_5_vision qwen3_5_moe_vision glm4v_vision": {
        "depth": _TOWER_DEPTH
    },
    "qwen2_5_vl_vision": {"fullatt_block_indexes": size([0], []), "window_size": size(8, 16)},
    "qwen3_vl_vision qwen3_vl_moe_vision": {"deepstack_visual_indexes": size([0], [])},
    "qwen3_vl_vision qwen3_vl_moe_vision qwen3_5_vision qwen3_5_moe_vision": {
        "num_position_embeddings": size(4, rare=[9])
    },
    "muse_glimmer": {"out_hidden_size": follow(lambda c: c.vision_config.hidden * c.vision_config.merge_size**2)},
    "muse_glimmer_vision": {
        "layer_types": size(layers("full_attention"), layers("window_attention")),
        "pos_emb_width": follow(lambda c: c.pos_emb_height),
    },
    "gemma4 gemma4_unified": {"media": media(_gemma4_media)},
    "gemma4_audio": {
        ATTENTION: hold("HF has no other kernel for this tower", "eager"),
        "hidden_size": size(16),
        "num_hidden_layers": size(1),
        "num_attention_heads": size(2),
        "subsampling_conv_channels": hold("the first is also the number of mel bins", [8, 4]),
        "output_proj_dims": size(12),
        "attention_chunk_size": size(2),
        "attention_context_left": size(3),
        "attention_context_right": hold("the released towers are causal"),
        "attention_invalid_logits_value": hold("stands for minus infinity"),
        "use_clipped_linears": hold("drawn weights would give the clips no room", False),
    },
    "gemma4_unified_audio": {"audio_embed_dim": size(8)},
    "gemma4_vision gemma4_unified_vision": {"pooling_kernel_size": size(2, rare=[3])},
    "gemma4_unified_vision": {"output_proj_dims": follow(lambda c: c.mm_embed_dim)},
    "florence2": {"media": _square_image(lambda c: 5), "vision_config": {"image_size": choice(8)}},
    "florence_vision": {
        "depths": size([1], [2]),
        "embed_dim": size([16], [24]),
        "num_heads": size([2], [4]),
        "num_groups": size([2], [4]),
        "patch_size": hold("one stage with a 2 x 2 output", [4]),
        "patch_stride": hold("one stage with a 2 x 2 output", [4]),
        "patch_padding": hold("one stage with a 2 x 2 output", [0]),
        "patch_prenorm": draw([False], [True]),
        "max_position_embeddings": size(8),
        "window_size": size(2, 3),
        "projection_dim": follow(lambda c: c.text.hidden),
    },
    "t5gemma2": {"media": media(_encoder_image)},
    "emu3": {"vocabulary_map": hold("image tokens must be named", _EMU3_TOKENS), "media": media(_quantised_image)},
    "emu3_vqgan": {
        "double_latent": hold("HF's quantiser cannot read a doubled latent"),
        "codebook_size": hold("each code needs a named token", _CODES),
        "base_channels": hold("HF normalises in 32 groups", 32),
        "hidden_size": hold("must equal the last stage's channels", 32),
        "num_attention_heads": size(1, rare=[2]),
        "channel_multiplier": hold("one stage keeps the tokenizer tiny", [1]),
        "attn_resolutions": size([], rare=[[0]]),
        "num_res_blocks": size(1),
    },
    "gemma3n": {
        "audio_soft_tokens_per_image": hold("as many as the prompt has", 2),
        "vision_soft_tokens_per_image": hold("as many as the tower makes", 1),
        "media": media(lambda c, batch: _with_sound(Media(), batch, 8), _gemma3n_media),
    },
    "gemma3n_vision": {
        "architecture": hold("the smallest timm model that takes the same arguments", "test_efficientnet"),
        "model_args": hold("passed to timm"),
        "hidden_size": hold("the width of that timm model", 256),
    },
    "gemma3n_vision gemma3n_audio": {
        "vocab_size": size(2),
        "vocab_offset": follow(lambda c: c.text.vocab_size - 2),
    },
    "gemma3n_audio": {
        "hidden_size": size(16),
        "conf_num_hidden_layers": size(1),
        "sscp_conv_channel_size": size([4, 4]),
        "sscp_conv_kernel_size": hold("fixes the number of audio tokens"),
        "sscp_conv_stride_size": hold("fixes the number of audio tokens"),
        "input_feat_size": size(8),
    },
}
