from typing import Any

import torch
from torch import Tensor

from harness.checking.call_options import check_options
from harness.checking.checks import Check
from harness.checking.claims import claim
from harness.checking.excuses import hf_alone
from harness.checking.masks import SHORTEST, hf_arguments, mask_argument, real_tokens, sound_masks
from harness.models.anatomy import components
from harness.models.specimen import Specimen
from harness.models.standalone import comparable, input_of, logits_in, output

_CALLS = ("forward", "run_with_hooks", "run_with_cache")


def _hf_stack(specimen: Specimen) -> str | None:
    """The path of HF's list of blocks, if the bridge has one stack. Their order is then HF's own."""
    return components(specimen).get("blocks.0", "").rpartition(".")[0] or None


def hf_stream(hf: Any, stack: str, layer: int, x: Tensor, kw: dict[str, Any]) -> Tensor:
    """What enters block `layer`, or leaves the last block if there is no such one."""
    blocks, seen = hf.get_submodule(stack), []

    def note(_: Any, args: Any, kwargs: Any, result: Any = None) -> None:
        stream = result if result is not None else args or kwargs["hidden_states"]
        seen.append((stream if torch.is_tensor(stream) else stream[0]).clone())

    register = blocks[-1].register_forward_hook if layer == len(blocks) else blocks[layer].register_forward_pre_hook
    with register(note, with_kwargs=True):
        hf(x, **kw)
    return seen[0]


def called(bridge: Any, call: str, x: Tensor, **options: Any) -> Tensor:
    if call == "run_with_cache":
        return bridge.run_with_cache(x, names_filter="blocks.0.hook_out", **options)[0]
    return getattr(bridge, call)(x, **options)


def layer_number(layer: str, depth: int) -> int:
    return {"first": 0, "second": min(1, depth - 1), "last": -1, "end": depth}[layer]


def without_padding(stream: Tensor, real: Tensor) -> Tensor:
    """Zero at masked tokens. A model with several streams keeps them before the batch axis or after the positions."""
    for axis in range(stream.ndim - 2):
        if stream.shape[axis : axis + 2] == real.shape:
            stream = stream.where(real.reshape(*real.shape, *[1] * (stream.ndim - 2 - axis)), 0)
    return stream


def stops_at_hfs_stream(
    bridge: Any, hf: Any, stack: str, x: Tensor, kw: dict[str, Any], stop: str, mask: str, call: str
) -> tuple[Tensor, Tensor]:
    """stop_at_layer returns the stream that enters that block in HF, or that leaves the last one."""
    layer = layer_number(stop, len(hf.get_submodule(stack)))
    ours = called(bridge, call, x, stop_at_layer=layer, **kw, **mask_argument(x, mask))
    theirs = hf_stream(hf, stack, layer, x, kw | hf_arguments(hf, x, mask))
    if mask != "none" and ours.shape == theirs.shape:
        ours, theirs = (without_padding(stream, real_tokens(x, mask)) for stream in (ours, theirs))
    return comparable(bridge, ours), comparable(bridge, theirs)


def resumes_to_hfs_output(
    bridge: Any, hf: Any, text: Tensor, start: str, mask: str, call: str
) -> tuple[Tensor, Tensor]:
    """Stopping at a block and starting there again, under one mask, gives HF's output."""
    given, real = mask_argument(text, mask), real_tokens(text, mask)
    layer = 0 if start == "input_to_embed" else layer_number(start, len(bridge.blocks))
    if start == "input_to_embed":
        stream, _, _, given["attention_mask"] = bridge.input_to_embed(text, **given)
    else:
        stream = bridge(text, stop_at_layer=layer, **given)
    ours = called(bridge, call, stream, start_at_layer=layer, **given)
    return comparable(bridge, ours[real]), comparable(bridge, output(hf, text, hf_arguments(hf, text, mask))[real])


def only_blocks_in_range_are_seen(bridge: Any, text: Tensor, start: str, stop: str, call: str) -> tuple[Any, Any]:
    """With start_at_layer and stop_at_layer, hooks and caches see the blocks between the two and no embedding."""
    depth = len(bridge.blocks)
    names = ["embed.hook_out", *(f"blocks.{layer}.hook_out" for layer in range(depth))]
    first, last = (None if side == "none" else layer_number(side, depth) for side in (start, stop))
    x = text if first is None else bridge(text, stop_at_layer=first)
    layers = {"start_at_layer": first, "stop_at_layer": last}
    seen: list[str] = []
    if call == "run_with_cache":
        seen += bridge.run_with_cache(x, names_filter=names, **layers)[1].keys()
    else:
        hooks = [(name, lambda value, hook, name=name: seen.append(name)) for name in names]
        bridge.run_with_hooks(x, fwd_hooks=hooks, **layers)
    expected = [first is None, *(layer in range(depth)[first:last] for layer in range(depth))]
    return torch.tensor([name in seen for name in names]).float(), torch.tensor(expected).float()


def missing_layer_is_an_error(bridge: Any, x: Tensor, kw: dict[str, Any], layer: int) -> tuple[float, float]:
    """A stop_at_layer beyond the stack raises (1); it does not return something else as the stream (0)."""
    try:
        bridge(x, stop_at_layer=layer, **kw)
    except ValueError:
        return 1.0, 1.0
    return 0.0, 1.0


def embeddings_give_hfs_output(bridge: Any, hf: Any, text: Tensor) -> tuple[Tensor, Tensor]:
    """A float input is HF's inputs_embeds."""
    embeddings = hf.get_input_embeddings()(text)
    return bridge(embeddings.clone()), logits_in(hf(inputs_embeds=embeddings))


def frames_give_hfs_stream(bridge: Any, hf: Any, encoder: str, x: Tensor, masked: bool) -> tuple[Tensor, Tensor]:
    """encoder_output makes of audio frames what HF's encoder does, with padded frames too."""
    frames = input_of(hf, encoder, x, {})
    real = torch.ones(frames.shape[:2], dtype=torch.bool)
    real[::2, -1] = not masked
    ours = bridge.encoder_output(frames, real.long() if masked else None)
    return ours[real], hf.get_submodule(encoder)(frames, attention_mask=real if masked else None)[0][real]


def _check_resuming(specimen: Specimen, check: Check, masks: list[str]) -> None:
    options = {"start": ("first", "second", "last", "input_to_embed"), "mask": masks, "call": _CALLS}
    if check_options(specimen, check, resumes_to_hfs_output, options) and specimen.mode == "raw":
        ranges = {"start": ("none", "first", "last"), "stop": ("none", "last", "end"), "call": _CALLS[:0:-1]}
        check_options(specimen, check, only_blocks_in_range_are_seen, ranges)


@claim(cases="few")
def test_partial_forward(specimen: Specimen, check: Check) -> None:
    """stop_at_layer gives HF's stream, and start_at_layer and input_to_embed complete it to HF's output,
    under masks too."""
    stack, hf, raw = _hf_stack(specimen), specimen.hf, specimen.mode == "raw"
    if stack is None:
        check.skip("the model has no single stack of blocks")
    if specimen.case.length < SHORTEST:
        check.skip("the input is too short for a mask with a gap")
    # After an image, some of HF's models keep position offsets that a resumed text would pick up.
    has_text = not specimen.x.is_floating_point() and not specimen.case.media
    masks = sound_masks(specimen, check, ("gap", "left", "additive_4d")) if has_text and raw else ["none"]
    options = {"stop": ("second", "first", "last", "end"), "mask": ["none"] if specimen.kw else masks, "call": _CALLS}
    stops = check_options(specimen, check, stops_at_hfs_stream, options, stack=stack)
    if stops and has_text:
        _check_resuming(specimen, check, masks)
    if raw:
        depth = len(hf.get_submodule(stack))
        for layer in (depth + 1, -depth - 1):
            check(missing_layer_is_an_error, layer=layer)
    encoder = stack.rpartition(".")[0]
    if raw and hasattr(hf.get_submodule(encoder), "pos_conv_embed") and hasattr(specimen.bridge, "encoder_output"):
        check_options(specimen, check, frames_give_hfs_stream, {"masked": (False, True)}, encoder=encoder)
    if raw and has_text and hasattr(hf, "get_input_embeddings"):
        embed = hf_alone(
            lambda: logits_in(hf(inputs_embeds=hf.get_input_embeddings()(specimen.text))).isfinite().all(),
            "HF takes no inputs_embeds",
        )
        check(embeddings_give_hfs_output, unless=embed)
