"""The gate from end to end, in a git checkout of TransformerLens 4.5.0. Each run starts three interpreters."""

from xml.etree import ElementTree

import pytest
from checkouts import ADAPTERS, Checkout

from tools.releases import release

pytestmark = pytest.mark.slow

QUICK = ["--profile", "smoke", "--property", "logit_scale", "-n", "1"]


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path / "tl").copy_package(release("4.5.0"))


def start_a_branch(checkout):
    checkout.append("pyproject.toml", '[tool.pytest.ini_options]\naddopts = ["--no-such-plugin"]\n')
    checkout.append("conftest.py", "raise SystemExit('must not be read')\n")
    checkout.append(".gitignore", "*.pyc\n")
    checkout.git("init", "-q", "-b", "main")
    checkout.commit()
    checkout.git("checkout", "-qb", "feature")


def add_ministral(checkout):
    source = (
        "from .mistral import MistralArchitectureAdapter\nclass MinistralAdapter(MistralArchitectureAdapter): pass\n"
    )
    checkout.append(f"{ADAPTERS}/ministral.py", source)
    checkout.append(f"{ADAPTERS}/__init__.py", "from .ministral import MinistralAdapter\n")
    factory = "transformer_lens/factories/architecture_adapter_factory.py"
    checkout.edit(factory, "    ArceeArchitectureAdapter,\n", "    ArceeArchitectureAdapter,\n    MinistralAdapter,\n")
    checkout.edit(factory, '    "BD3LM":', '    "MinistralForCausalLM": MinistralAdapter,\n    "BD3LM":')


def test_a_bug_fails_the_gate_beside_changes_that_pass_and_replays_in_the_checkout(lenscheck, checkout, tmp_path):
    start_a_branch(checkout)
    checkout.edit(f"{ADAPTERS}/granite.py", "return 1.0 / float(", "return 1.0 * float(")
    checkout.edit(f"{ADAPTERS}/internlm2.py", "super().__init__(cfg)", "super().__init__(cfg); cfg.mistyped")
    checkout.append(f"{ADAPTERS}/arcee.py", "ArceeArchitectureAdapter.supports_batched_generation = False\n")
    checkout.append("lenscheck-accept.txt", "Arcee* flag:supports_batched_generation It never worked\n")
    add_ministral(checkout)
    checkout.commit()
    before = set(checkout.folder.rglob("*"))
    options = [*QUICK, *(f"--arch={name}" for name in ("granite", "arcee", "ministral", "internlm2*"))]
    options += ["--junit", tmp_path / "gate.xml", "--out", tmp_path / "out"]
    done = lenscheck("gate", *options, cwd=checkout.folder, GITHUB_STEP_SUMMARY=str(tmp_path / "summary.md"))

    assert done.status == 1
    failed = {(r["architecture"], r["property"]) for r in done.report["results"] if r["status"] == "failed"}
    assert failed == {("GraniteForCausalLM", "logit_scale"), ("InternLM2ForCausalLM", "logit_scale")}
    assert [f["symptom"] for f in done.result("InternLM2ForCausalLM", "logit_scale")["findings"]] == ["lost coverage"]
    assert done.result("MinistralForCausalLM", "logit_scale")["status"] == "passed"
    assert ElementTree.parse(tmp_path / "gate.xml").find("testsuite").get("failures") == "2"
    comment = (tmp_path / "summary.md").read_text()
    assert "logits_scaling" in comment
    assert "It never worked" in comment
    assert "MinistralForCausalLM is new" in comment
    assert "--arch left out 2 architectures that the change can affect: GraniteMoeFor" in comment

    # The installed TL has no such bug.
    saved_case = done.result("GraniteForCausalLM", "logit_scale")["findings"][0]["saved_case"]
    replayed = lenscheck("replay", saved_case, cwd=checkout.folder / "transformer_lens")
    assert (replayed.status, "still failing" in replayed.text) == (1, True)
    assert set(checkout.folder.rglob("*")) == before


def test_an_adapter_file_that_alters_a_shared_class_is_caught_on_other_architectures(lenscheck, checkout):
    checkout.append(f"{ADAPTERS}/arcee.py", "from .llama import LlamaArchitectureAdapter as Llama\n")
    checkout.append(f"{ADAPTERS}/arcee.py", "Llama.__mro__[-2].supports_causal_loss = False\n")
    done = lenscheck("gate", *QUICK, "--shard", "90/100", "--base", release("4.5.0"), "--head", checkout.folder)
    ((key, reason), *_) = done.report["gate"]["selection"].items()
    assert reason == f"its behaviour changed, and {ADAPTERS}/arcee.py runs code when it is imported"
    assert (done.status, done.result(key, "behaviour")["status"]) == (1, "failed")
