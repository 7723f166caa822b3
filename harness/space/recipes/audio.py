"""Audio encoders and audio-language models. `media` says what a clip looks like to each."""

from typing import Any

from harness.core.case import Media
from harness.space.fields import AUDIO, MEDIA_END, MEDIA_START
from harness.space.recipes.vision import media
from harness.space.rules import choice, draw, follow, hold, size

_FRAMES = 16
_SOURCE_POSITIONS = hold("half the frames of the drawn clip", _FRAMES // 2)


def _spoken_prompt(mask: str, tokens: int, framed: bool = False) -> Any:
    def build(c: Any, batch: int) -> Media:
        return Media(
            noise={"input_features": [batch, c.audio_config.num_mel_bins, _FRAMES]},
            exact={mask: [[1] * _FRAMES] * batch},
            prompt=[MEDIA_START, *[AUDIO] * tokens, MEDIA_END] if framed else [AUDIO] * tokens,
        )

    return media(build)


RECIPES: dict[str, dict[str, Any]] = {
    "hubert wav2vec2": {
        "conv_dim": size([8, 8], [6, 10]),
        "conv_kernel": size([4, 3], [3, 2]),
        "conv_stride": size([2, 2], [3, 1]),
        "feat_extract_norm": draw("group", "layer"),
        "num_conv_pos_embeddings": size(4, 3),
        "num_conv_pos_embedding_groups": size(2, 4),
        "media": media(lambda c, batch: Media(noise={"input_values": [batch, 30]})),
    },
    "wav2vec2": {"output_hidden_size": follow(lambda c: c.hidden)},  # The pre-training head assumes it.
    "audio-spectrogram-transformer": {
        "num_mel_bins": size(8, 12),
        "max_length": size(12, 8),
        "media": media(lambda c, batch: Media(noise={"input_values": [batch, c.max_length, c.num_mel_bins]})),
    },
    "whisper qwen2_audio_encoder audioflamingo3_encoder": {"max_source_positions": _SOURCE_POSITIONS},
    "whisper": {
        "median_filter_width": hold("used only for timestamps"),
        "media": media(lambda c, batch: Media(noise={"input_features": [batch, c.num_mel_bins, _FRAMES]})),
    },
    "qwen2_audio": {"media": _spoken_prompt("feature_attention_mask", 4)},
    "audioflamingo3": {"media": _spoken_prompt("input_features_mask", 4)},
    "musicflamingo": {
        "media": _spoken_prompt("input_features_mask", 4, framed=True),
        "rope_parameters": hold("the audio clock has one form"),
    },
    "glmasr": {"media": _spoken_prompt("input_features_mask", 2)},
    "glmasr_encoder": {
        "intermediate_size": follow(lambda c: 4 * c.hidden),  # The projector joins four frames.
        "rope_type": choice("default"),
    },
}
