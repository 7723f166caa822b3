"""Which of HF's tensors each hook's name promises.

A name that TL documents gets its place from HF's operations alone. Only `hook_in` and `hook_out` of a component
that TL gives no role, such as `q_a_proj`, rest on which HF module the adapter says that it wraps.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from harness.checking.meanings.block import block_meanings
from harness.checking.meanings.component import ALIASES, module_meanings, router_meanings
from harness.checking.meanings.place import Place
from harness.models.anatomy import components
from harness.models.layers import Layer, stacks
from harness.models.sites import is_linear_step, is_projection
from harness.models.specimen import Specimen, once
from harness.models.trace import Node

Meanings = dict[str, list[Place]]


@once(per_mode=False)
def meanings(specimen: Specimen) -> Meanings:
    """Hook -> its places. Any one of them will do, and the first is the one to name in a finding."""
    trace, paths = specimen.trace, components(specimen)
    found: Meanings = {}

    def add(prefix: str, relative: Meanings) -> None:
        for hook, places in relative.items():
            # Of a module that runs twice, TL's cache holds the last run.
            usable = [place for place in places if place.fits and trace.named[place.node.name] is place.node]
            found.update({f"{prefix}.{hook}": usable} if usable else {})

    for name, path in (paths | _outer_paths(specimen)).items():
        add(name, module_meanings(trace, _by_name(specimen, name, path)))
        add(name, router_meanings(trace, path) if name.endswith(("gate", "router")) else {})
    for name, layer in _layers(specimen):
        inner = {part.removeprefix(f"{name}."): path for part, path in paths.items() if part.startswith(f"{name}.")}
        add(name, block_meanings(trace, layer, inner, is_text=not name.startswith("vision")))
    found |= _end_meanings(specimen, found)
    for hook in specimen.bridge.hook_dict:
        owner, dot, alias = hook.rpartition(".")
        targets = [hook, *(f"{owner}{dot}{target}" for target in ALIASES.get(alias, ()))]
        found[hook] = next((found[target] for target in targets if found.get(target)), [])
    return {hook: places for hook, places in found.items() if places}


def _end_meanings(specimen: Specimen, found: Meanings) -> Meanings:
    """The docs ask for what enters the stream and for the logits, so a multiplier may come before either hook."""
    ends = {
        hook: [
            replace(place, node=node, slack="mean") for place in found.get(hook, []) for node in _rescaled(place.node)
        ]
        for hook in ("embed.hook_out", "unembed.hook_out")
    }
    if specimen.head:
        ends["unembed.hook_out"].append(Place(specimen.trace.named[":out"], "logits", slack="mean"))
    for entering in (found.get("blocks.0.hook_in") or found.get("encoder_blocks.0.hook_in", []))[:1]:
        # Where the embeddings are normalised, TL lets hook_embed be the result, so that the rows add up.
        if any(node.operation == "norm" for node in entering.node.line(is_projection)):
            ends["hook_embed"] = [*ends["embed.hook_out"], replace(entering, role="normalised embeddings")]
    return ends


def _rescaled(node: Node) -> list[Node]:
    steps = node.onward(lambda child: is_linear_step(child) and child.operation in ("mul", "div", "imul"))
    return list(steps)


def _by_name(specimen: Specimen, name: str, path: str) -> str:
    """A component called `q_norm` must be HF's `q_norm`, if HF has one there."""
    namesake = f"{path.rpartition('.')[0]}.{name.rpartition('.')[2]}"
    return namesake if "_" in name.rpartition(".")[2] and f"{namesake}:out" in specimen.trace.named else path


@once(per_mode=False)
def _stacks(specimen: Specimen) -> dict[str, list[Layer]]:
    return stacks(specimen.trace)


def _outer_paths(specimen: Specimen) -> dict[str, str]:
    paths = {"unembed": specimen.head} if specimen.head else {}
    last = [layers[-1].exit for layers in _stacks(specimen).values()][-1:]
    behind = specimen.trace.named.get(f"{specimen.final_norm}:in")
    # The last norm is the stream's own unless a head transforms the stream first.
    source = behind and behind.line(lambda node: node.is_product or node.operation == "norm" or node in last)[-1]
    if specimen.final_norm and source in last:
        paths["decoder_ln_final" if specimen.has_decoder else "ln_final"] = specimen.final_norm
    return paths


def _layers(specimen: Specimen) -> Iterator[tuple[str, Layer]]:
    """TL's name for each of HF's blocks. The main stack is the one that HF runs last."""
    by_path, in_order = _stacks(specimen), list(_stacks(specimen).values())
    firsts = {name.removesuffix(".0"): path for name, path in components(specimen).items() if name.endswith(".0")}
    named = {name: by_path.get(path.removesuffix(".0"), []) for name, path in firsts.items()}
    for name, place in (("blocks", -1), ("decoder_blocks", -1), ("encoder_blocks", -2)):
        if name in specimen.bridge._modules and len(in_order) >= -place:
            named[name] = in_order[place]
    for name, layers in named.items():
        yield from ((f"{name}.{number}", layer) for number, layer in enumerate(layers))
