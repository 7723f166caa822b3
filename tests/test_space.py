import dataclasses

import pytest
import torch
import transformers

from harness.core.errors import UsageError
from harness.core.options import Options
from harness.engine.session import Session
from harness.models import catalog
from harness.models.limits import TooLargeError, require_small
from harness.models.origins import ModelOrigin
from harness.models.registry import registry
from harness.models.specimen import Specimen
from harness.space.plan import plan
from harness.space.rows import Choice
from harness.space.scope import Schema

ADAPTERS = registry()
SHIPPED = [key for key in ADAPTERS if key in catalog.shipped()]
NOT_IN_TL = ["HyperCLOVAX", "GraniteMoeShared", "Persimmon", "BioGpt", "Ministral"]


def rejections(origin, seed):
    space = origin.space(seed)
    rows, errors = plan(space, "ci", seed)["all"], []
    for row in rows:
        try:
            with torch.no_grad():
                Specimen(origin, space.case(row))
        except ImportError as error:
            pytest.skip(str(error))
        except Exception as error:
            errors.append(repr(error))
    return errors, len(rows)


@pytest.mark.slow
@pytest.mark.parametrize("key", SHIPPED + [f"{name}ForCausalLM" for name in NOT_IN_TL])
def test_hf_runs_at_least_95_percent_of_drawn_configs(key):
    assert (key in ADAPTERS) == (key in SHIPPED)
    origin = ModelOrigin(key, catalog.model_class_for(key))
    errors, drawn = rejections(origin, seed=7)
    assert len(errors) < 0.05 * drawn, errors


def test_every_field_is_drawn_or_held_for_a_reason():
    for key in SHIPPED:
        assert ModelOrigin(key, catalog.model_class_for(key)).space(0).undrawn() == [], key


def test_a_new_field_is_drawn_if_its_type_allows_and_named_otherwise():
    @dataclasses.dataclass
    class Future:
        use_magic: bool = False
        magic_multiplier: float = 7.0
        magic_style: str = "plain"

    schema = Schema.of(Future)
    assert schema.rules["use_magic"].values == (False, True)
    neutral, *ranges = schema.rules["magic_multiplier"].values
    numbers = [number for span in ranges for number in span.numbers]
    assert (neutral, min(numbers), max(numbers)) == (1.0, 1 / 64, 64)
    assert schema.undrawn == ["magic_style"]


def test_aliases_stand_for_shipped_classes():
    aliases = {key: catalog.class_name_for(key, ADAPTERS) for key in ADAPTERS if key not in SHIPPED}
    assert {key: name for key, name in aliases.items() if name} == {
        "Gemma1ForCausalLM": "GemmaForCausalLM",
        "JetMoEForCausalLM": "JetMoeForCausalLM",
        "MPTForCausalLM": "MptForCausalLM",
        "NeoForCausalLM": "GPTNeoForCausalLM",
        "NeoXForCausalLM": "GPTNeoXForCausalLM",
        "PhiMoEForCausalLM": "PhimoeForCausalLM",
        "T5WithLMHeadModel": "T5ForConditionalGeneration",
    }


@pytest.mark.parametrize(
    ("pattern", "stems"),
    [
        ("granite", [""]),
        ("GraniteForCausalLM", [""]),
        ("GRANITE", [""]),
        ("granite-moe", ["Moe"]),
        ("granite*", ["", "Moe", "MoeHybrid"]),
    ],
)
def test_architecture_spellings(pattern, stems):
    assert catalog.select([pattern], ADAPTERS)[0] == [f"Granite{stem}ForCausalLM" for stem in stems]


def test_an_unknown_architecture_gets_the_nearest_names():
    with pytest.raises(UsageError, match="nearest: GraniteForCausalLM"):
        catalog.select(["granit"], ADAPTERS)


@pytest.mark.parametrize("change", [{"hidden_size": 4_800_000}, {"num_hidden_layers": 1_000_000}])
def test_an_oversized_config_is_refused_before_allocation(change):
    origin = ModelOrigin("LlamaForCausalLM", transformers.LlamaForCausalLM)
    case = origin.space(0).case({})
    with pytest.raises(TooLargeError):
        require_small(origin, case.model_copy(update={"config": case.config | change}))


@pytest.mark.parametrize("key", ["GemmaForCausalLM", "GPT2LMHeadModel", "NemotronForCausalLM"])
def test_all_weights_are_drawn_and_the_identity_norm_is_one(key):
    origin = Session(Options()).architectures.origin(key)
    space = origin.space(0)
    assert all(weight.std() > 0.05 for weight in origin.build(space.case({})).parameters())
    with torch.no_grad():
        specimen = Specimen(origin, space.case({"final_norm": Choice(1)}))
    signs = torch.tensor([[[1.0, -1.0] * 24]])
    torch.testing.assert_close(specimen.hf.get_submodule(specimen.final_norm)(signs), signs, atol=1e-4, rtol=0)
