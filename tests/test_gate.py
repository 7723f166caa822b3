"""The gate, in a git checkout of TransformerLens 4.5.0."""

import shutil
import subprocess
from xml.etree import ElementTree

import pytest

from harness.cli import main
from tools.releases import release

ADAPTERS = "transformer_lens/model_bridge/supported_architectures"
GRANITES = {"GraniteForCausalLM", "GraniteMoeForCausalLM", "GraniteMoeHybridForCausalLM"}
QUICK = ["--profile", "smoke", "--property", "logit_scale"]


class Checkout:
    def __init__(self, folder):
        self.folder = folder

    def git(self, *arguments):
        command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *arguments]
        return subprocess.run(command, cwd=self.folder, check=True, capture_output=True, text=True).stdout

    def edit(self, path, old, new):
        file = self.folder / path
        assert old in file.read_text()
        file.write_text(file.read_text().replace(old, new, 1))

    def append(self, path, text):
        with (self.folder / path).open("a") as file:
            file.write(text)


@pytest.fixture
def checkout(tmp_path):
    checkout = Checkout(tmp_path / "tl")
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(release("4.5.0") / "transformer_lens", checkout.folder / "transformer_lens", ignore=ignored)
    (checkout.folder / "pyproject.toml").write_text('[tool.pytest.ini_options]\naddopts = ["--no-such-plugin"]\n')
    (checkout.folder / "conftest.py").write_text("raise SystemExit('must not be read')\n")
    checkout.git("init", "-q", "-b", "main")
    checkout.git("add", ".")
    checkout.git("commit", "-qm", "4.5.0")
    checkout.git("checkout", "-qb", "dev")
    checkout.git("commit", "-qm", "ahead of main", "--allow-empty")
    checkout.git("checkout", "-qb", "feature")
    return checkout


def test_comments_and_docs_affect_nothing(lenscheck, checkout):
    checkout.append(f"{ADAPTERS}/granite.py", "# A remark.\n")
    checkout.append("README.md", "Words.\n")
    done = lenscheck("gate", cwd=checkout.folder)
    assert done.status == 0
    assert "base: the merge base with dev" in done.text
    assert "affects no architecture" in done.text
    assert "merge base with main" in lenscheck("gate", cwd=checkout.folder, GITHUB_BASE_REF="main").text


def test_breaking_granites_scale_fails_and_leaves_the_checkout_alone(lenscheck, checkout, tmp_path):
    checkout.edit(f"{ADAPTERS}/granite.py", "return 1.0 / float(", "return 1.0 * float(")
    before = checkout.git("status", "--porcelain", "--ignored")
    outputs = ["--junit", tmp_path / "gate.xml"]
    done = lenscheck("gate", *QUICK, *outputs, cwd=checkout.folder, GITHUB_STEP_SUMMARY=str(tmp_path / "summary.md"))
    assert done.status == 1
    assert set(done.report["gate"]["selection"]) == GRANITES
    assert {r["architecture"] for r in done.report["results"] if r["status"] == "failed"} == GRANITES
    assert checkout.git("status", "--porcelain", "--ignored") == before
    assert "logits_scaling" in (tmp_path / "summary.md").read_text()
    assert ElementTree.parse(tmp_path / "gate.xml").find("testsuite").get("failures") == "3"


def test_adding_an_adapter_selects_only_it(lenscheck, checkout):
    source = f"from {ADAPTERS.replace('/', '.')}.mistral import MistralArchitectureAdapter\n\n\n"
    checkout.append(
        f"{ADAPTERS}/ministral.py", source + "class MinistralAdapter(MistralArchitectureAdapter):\n    pass\n"
    )
    checkout.edit(
        f"{ADAPTERS}/__init__.py",
        "__all__ = [",
        'from .ministral import MinistralAdapter\n__all__ = ["MinistralAdapter",',
    )
    factory = "transformer_lens/factories/architecture_adapter_factory.py"
    checkout.edit(factory, "    ArceeArchitectureAdapter,\n", "    ArceeArchitectureAdapter,\n    MinistralAdapter,\n")
    checkout.edit(factory, '    "BD3LM":', '    "MinistralForCausalLM": MinistralAdapter,\n    "BD3LM":')
    checkout.edit(
        "transformer_lens/tools/model_registry/__init__.py",
        '"GraniteForCausalLM",',
        '"GraniteForCausalLM", "MinistralForCausalLM",',
    )
    checkout.git("add", ".")
    checkout.git("commit", "-qm", "Add Ministral")
    done = lenscheck(
        "gate", "--base", "dev", "--head", "feature", *QUICK, "--property", "hook_liveness", cwd=checkout.folder
    )
    assert list(done.report["gate"]["selection"]) == ["MinistralForCausalLM"]
    assert (done.status, done.result("MinistralForCausalLM", "logit_scale")["status"]) == (0, "passed")


def test_shared_code_selects_all_that_use_it(checkout):
    from harness.core.options import Options
    from harness.engine.session import Session
    from harness.gate.changes import changed_files
    from harness.gate.selection import select

    base, lineages = release("4.5.0"), Session(Options()).survey().adapters

    def selection():
        return select(changed_files(base, checkout.folder), base, checkout.folder, lineages, lineages)

    checkout.append("transformer_lens/model_bridge/generalized_components/mpt_alibi_attention.py", "LIMIT = 1\n")
    assert set(selection()) == {"MptForCausalLM", "MPTForCausalLM"}
    checkout.append("transformer_lens/ActivationCache.py", "LIMIT = 1\n")
    assert set(selection()) == set(lineages)


def test_old_failures_pass_but_a_second_fault_or_lost_coverage_does_not(lenscheck, checkout):
    checkout.append(f"{ADAPTERS}/gpt2.py", "HARMLESS = 1\n")
    checkout.append(f"{ADAPTERS}/arcee.py", "ArceeArchitectureAdapter.supports_compatibility_mode = False\n")
    fault = "\nGemma2ArchitectureAdapter.prepare_model = lambda _, hf: hf.lm_head.weight.data.mul_({}).shape\n"
    checkout.append(f"{ADAPTERS}/gemma2.py", fault.format(1.1))
    checkout.git("commit", "-qm", "An old fault", f"{ADAPTERS}/gemma2.py")
    checkout.append(f"{ADAPTERS}/gemma2.py", fault.format(1.5))
    checkout.append(f"{ADAPTERS}/internlm2.py", "HARMLESS = 1\n")
    options = ["--profile", "smoke", "--property", "hf_parity", "--property", "compat_invariance"]
    done = lenscheck("gate", "--base", "HEAD", *options, cwd=checkout.folder)

    def changes(key, name):
        return {(f["change"], f["symptom"]) for f in done.result(key, name)["findings"]}

    assert done.status == 1
    assert changes("GPT2LMHeadModel", "hf_parity") == {("already_there", "output_is_hfs: wrong values")}
    assert changes("Gemma2ForCausalLM", "hf_parity") == {("new", "output_is_hfs: wrong values")}
    assert ("new", "lost coverage") in changes("ArceeForCausalLM", "compat_invariance")
    assert done.result("InternLM2ForCausalLM", "hf_parity")["status"] == "unavailable"


def test_an_adapter_that_can_no_longer_be_built_alone_is_lost_coverage(lenscheck, checkout):
    checkout.edit(f"{ADAPTERS}/internlm2.py", "super().__init__(cfg)", "super().__init__(cfg); cfg.mistyped")
    done = lenscheck("gate", *QUICK, cwd=checkout.folder)
    assert done.status == 1
    assert [f["symptom"] for f in done.result("InternLM2ForCausalLM", "logit_scale")["findings"]] == ["lost coverage"]


def test_a_refusal_that_replaces_a_wrong_answer_is_a_fix(lenscheck, checkout):
    refusal = """
def _refuse(self, hf_model):
    if not hf_model.config.scale_attn_weights:
        raise NotImplementedError("unscaled attention is not supported")
GPT2ArchitectureAdapter.prepare_model = _refuse
"""
    checkout.append(f"{ADAPTERS}/gpt2.py", refusal)
    done = lenscheck(
        "gate", "--profile", "smoke", "--property", "hf_parity", "--property", "builds", cwd=checkout.folder
    )
    assert done.status == 0
    assert [f["config"] for f in done.result("GPT2LMHeadModel", "hf_parity")["fixed"]] == [
        {"scale_attn_weights": False}
    ]


@pytest.mark.parametrize("ref", ["no-such-ref", "--output=x"])
def test_a_bad_ref_is_a_usage_error(checkout, monkeypatch, capsys, ref):
    monkeypatch.chdir(checkout.folder)
    assert main(["gate", f"--base={ref}"]) == 2
    assert f"--base {ref} is neither a folder" in capsys.readouterr().err


def test_a_head_that_does_not_import_is_no_pass(lenscheck, checkout):
    checkout.append(f"{ADAPTERS}/granite.py", "def broken(:\n")
    done = lenscheck("gate", cwd=checkout.folder)
    assert done.status == 2
    assert "does not import: SyntaxError" in done.text
