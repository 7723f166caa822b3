"""Every public name through which a researcher's numbers pass is used by a property, or left out for a reason."""

import ast
import inspect
import re
from pathlib import Path
from typing import get_args

from transformer_lens import ActivationCache, patching
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.tools import analysis

from harness.core.case import HookFlag
from harness.core.modules import import_file

ROOT = Path(__file__).parent.parent
BUILDING = ROOT / "harness" / "models" / "building.py"

LEFT_OUT = {
    "a property calls it through another public name": (
        "process_weights check_hooks_to_add get_sparse_decomposition solve_coordinate_patch orthonormal_subspace"
        " run_with_intervention stack_params_for"
    ),
    "it moves the model to a device, and only the CPU is used": "cpu cuda ipu mps mtia xpu",
    "it describes TL's own mapping or catalogue, of which HF says nothing": (
        "block_hooks block_submodules layer_types mod_dict check_model_support list_supported_models"
    ),
    "it computes nothing": "clear_contexts clear_hook_registry toggle_autodiff",
    "it draws fresh weights, which have no right value": "boot_native init_weights random_init_bridge reinitialized",
    "it takes tensors and never a model, so HF is no oracle for it": (
        "arbitrary_targets fit_sparse_probe sweep_sparse_probe projection_kernel random_projection_kernel_moments"
    ),
    "it needs a head, a sampler, a processor or a checkpoint format that no drawn model has": (
        "predict_next_sentence to_sentence_pair_tokens diffusion_generate prepare_multimodal_inputs boot_tl_legacy"
    ),
}


def public_names():
    classes = [cls for owner in (TransformerBridge, ActivationCache) for cls in owner.__mro__]
    names = {name for cls in classes if cls.__module__.startswith("transformer_lens") for name in vars(cls)}
    names |= {name for name, value in vars(patching).items() if name.startswith("get_act_patch") and callable(value)}
    names |= {name for name in analysis.__all__ if inspect.isfunction(getattr(analysis, name))}
    return {name for name in names if not name.startswith("_")}


def names_in_properties():
    """Attributes, imported names, and words in the strings from which calls are made. Docstrings do not count."""
    # These names are put together at run time.
    sweeps = import_file(ROOT / "properties" / "analysis" / "test_patching.py", "property").SWEEPS
    found = {f"get_act_patch_{name}" for name in sweeps} | {"QK_for_attn_layers", "OV_for_attn_layers"}
    found |= {f"set_{flag}" for flag in get_args(HookFlag)}
    for path in [*(ROOT / "properties").rglob("*.py"), *(ROOT / "harness" / "checking").rglob("*.py"), BUILDING]:
        nodes = list(ast.walk(ast.parse(path.read_text())))
        prose = {id(node.value) for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.Constant) and isinstance(node.value, str) and id(node) not in prose:
                found.update(re.findall(r"\w+", node.value))
            found.add(getattr(node, "attr", None) or getattr(node, "id", None))
    return found


def test_every_public_name_is_used_by_a_property_or_left_out_for_a_reason():
    left_out = {name for names in LEFT_OUT.values() for name in names.split()}
    assert sorted(public_names() - names_in_properties() - left_out) == []
    assert sorted(left_out - public_names()) == [], "these are gone from TL"
