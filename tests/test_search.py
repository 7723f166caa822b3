import itertools

import pytest

from harness.checking.claims import load_claims
from harness.core.options import Options
from harness.core.outcomes import Failure, Kind, Outcome, Verdict
from harness.engine.driver import Driver
from harness.engine.search import Search
from harness.engine.session import Session
from harness.findings.ledger import Entry, Ledger
from harness.space.knobs import WEIGHTS
from harness.space.plan import plan
from harness.space.rows import SIMPLEST, Choice


@pytest.fixture(scope="module")
def session():
    return Session(Options())


def classes(space, profile, seed):
    return [{name: row.get(name, SIMPLEST).kind for name in space.knobs} for row in plan(space, profile, seed)["all"]]


@pytest.mark.parametrize("key", ["LlamaForCausalLM", "DeepseekV3ForCausalLM"])
def test_ci_covers_every_value_and_every_pair_of_common_values(session, key):
    space = session.architectures.origin(key).space(5)
    rows, knobs = classes(space, "ci", 5), space.knobs
    assert len(rows) <= 36
    for name, knob in knobs.items():
        assert {row.get(name, 0) for row in rows} == set(range(len(knob.values)))
    for a, b in itertools.combinations(knobs.keys() - {WEIGHTS}, 2):
        wanted = set(itertools.product(range(knobs[a].common), range(knobs[b].common)))
        assert wanted <= {(row.get(a, 0), row.get(b, 0)) for row in rows}, (a, b)


def test_deep_covers_pairs_of_rare_values_too(session):
    space = session.architectures.origin("LlamaForCausalLM").space(0)
    rows, knobs = classes(space, "deep", 0), space.knobs
    for a, b in itertools.combinations(knobs.keys() - {WEIGHTS}, 2):
        wanted = set(itertools.product(range(knobs[a].ordinary), range(knobs[b].ordinary)))
        assert wanted <= {(row[a], row[b]) for row in rows}, (a, b)


def test_each_seed_draws_other_values_in_a_class(session):
    space = session.architectures.origin("GraniteForCausalLM").space(0)
    drawn = {space.case(row).config["logits_scaling"] for seed in range(5) for row in plan(space, "ci", seed)["all"]}
    assert len(drawn) > 30
    assert (min(drawn), max(drawn)) == (1 / 64, 64)


def test_smoke_moves_every_knob_in_four_models(session):
    space = session.architectures.origin("GraniteMoeHybridForCausalLM").space(0)
    rows = plan(space, "smoke", 0)["all"]
    assert len(rows) == 4
    assert set().union(*rows) == {name for name, knob in space.knobs.items() if knob.ordinary > 1}


def test_the_seed_alone_decides_the_plan(session):
    space = session.architectures.origin("LlamaForCausalLM").space(0)
    assert plan(space, "ci", 1) == plan(space, "ci", 1) != plan(space, "ci", 2)


@pytest.mark.slow
@pytest.mark.parametrize("key", ["GPT2LMHeadModel"])
def test_results_do_not_depend_on_the_order_or_selection_of_properties(key):
    session = Session(Options(profile="smoke"))

    def results(names):
        *_, outcome = session.check(key, names)
        return {result.property: result.model_dump() for result in outcome.results}

    names = list(load_claims())
    together = results(names)
    assert any(result["findings"] for result in together.values())
    assert results(names[::-1]) == together
    for name in ("dla_sum", "gradients", "hook_edits"):
        assert results([name])[name] == together[name]


@pytest.mark.parametrize("trigger", [{"mlp_bias"}, {"padding", "vocab_size"}, {"attention_bias", "edit", "mlp_bias"}])
def test_shrinking_finds_the_whole_trigger_and_nothing_else(session, trigger):
    space = session.architectures.origin("LlamaForCausalLM").space(0)
    simplest = space.case({}).facts()

    search, _ = searched(space, lambda facts: all(facts[name] != simplest[name] for name in trigger), Ledger())
    assert [set(found.trigger) for found in search.found] == [trigger]


def test_a_known_bug_is_recognised_without_shrinking_and_hides_no_other(session):
    space = session.architectures.origin("LlamaForCausalLM").space(0)
    scope = {"architectures": ["*"], "properties": ["p"], "symptoms": ["s"], "when": ["mlp_bias == true"]}
    ledger = Ledger(finding=[Entry(id="known", title="", cause="", pinned=space.case({}), **scope)])
    search, models = searched(space, lambda facts: facts["mlp_bias"], ledger)
    assert ([found.trigger for found in search.found], models) == (
        [{"mlp_bias": Choice(1)}],
        3,
    )  # Row, witness, detour.
    search, _ = searched(space, lambda facts: facts["mlp_bias"] or facts["attention_bias"], ledger)
    assert [found.trigger for found in search.found] == [{"mlp_bias": Choice(1)}, {"attention_bias": Choice(1)}]


def searched(space, fails, ledger):
    """The search after one row that moves every knob, and the number of models that it asked for."""
    asked = []

    def evaluate(case, names, scrutinise):
        asked.append(case)
        failed = Outcome(Kind.FAILED, failure=Failure(property="p", symptom="s"))
        return {"p": Verdict((failed if fails(case.facts()) else Outcome(Kind.HELD),))}

    search = Search("p", space, ledger)
    Driver(evaluate).run({"p": search.explore(dict.fromkeys(space.knobs, Choice(1)), 0)})
    return search, len(asked)


@pytest.mark.parametrize("loader", ["module", "boot"])
def test_a_mixture_of_experts_can_be_confirmed_in_float64(session, loader):
    case = session.architectures.origin("MixtralForCausalLM").space(0).case({})
    precise = case.model_copy(update={"dtype": "float64", "nudge": 1e-3, "loader": loader})
    (verdict,) = session.run_cases([(precise, "dla_sum")])
    assert verdict.compared
    assert not verdict.failures


def test_the_strategy_shrinks_to_the_one_knob_that_matters(session):
    from hypothesis import find, settings

    from harness.api import cases

    smallest = find(cases("granite"), lambda case: case.config["logits_scaling"] != 1, settings=settings(database=None))
    config, other = session.architectures.origin("GraniteForCausalLM").space(0).describe(smallest)
    assert (config, other) == ({"logits_scaling": 2.5}, {})
