"""TransformerLens's lock file pins an older transformers, in which some of HF's models behave differently."""

import pytest

from conftest import BROKEN
from harness.findings.ledger import PACKAGED, read_ledger
from tools.releases import locked_transformers

pytestmark = pytest.mark.slow
CALLS = BROKEN.parent / "planted" / "calls.py"


def options(flag, values):
    return [f"--{flag}={value}" for value in values]


def test_the_entries_for_it_reproduce_and_leave_nothing_new(lenscheck):
    entries = [entry for entry in read_ledger(PACKAGED).finding if not entry.fits_installed_versions()]
    keys = options("arch", {entry.pinned.architecture for entry in entries})
    names = options("property", {name for entry in entries for name in entry.properties})
    done = lenscheck("run", *keys, *names, "--profile=smoke", source=locked_transformers())
    assert (done.status, done.report["environment"]["versions"]["transformers"]) == (0, "5.13.0")
    assert entries and [entry for coverage in done.report["coverage"] for entry in coverage["stale_entries"]] == []


@pytest.mark.parametrize(
    ("key", "name", "profile", "way_out"),
    [
        ("FalconH1ForCausalLM", "builds", "ci", "more positions than its input"),
        ("Gemma3ForCausalLM", "builds", "ci", "long_inv_freq"),
        ("DeepseekV4ForCausalLM", "config_values", "ci", "long_inv_freq"),
        ("LEDForConditionalGeneration", "generation", "smoke", "uses the seed"),
        ("JambaForCausalLM", "strings", "ci", "takes no mask"),
        ("BambaForCausalLM", "generation", "smoke", "mask=left"),
    ],
)
def test_what_hf_itself_gets_wrong_there_is_counted_and_is_no_finding(lenscheck, key, name, profile, way_out):
    done = lenscheck("run", f"--arch={key}", f"--property={name}", f"--profile={profile}", source=locked_transformers())
    assert done.status == 0
    assert any(way_out in aside["reason"] for aside in done.result(key, name)["set_aside"])


@pytest.mark.parametrize(
    ("key", "name", "adapter"),
    [
        ("Qwen3NextForCausalLM", "padding", f"{BROKEN}:MixerIgnoresMask"),
        ("LEDForConditionalGeneration", "generation", f"{CALLS}:HfGenerateSamplesHot"),
        ("LEDForConditionalGeneration", "generation", f"{CALLS}:EncodesReversedPrompt"),
        ("JambaForCausalLM", "strings", f"{CALLS}:StringsRunReversed"),
    ],
    ids=lambda value: value.rpartition(":")[2],
)
def test_no_wrong_adapter_slips_through_an_entry_or_an_excuse_for_it(lenscheck, key, name, adapter):
    arguments = [f"--arch={key}", f"--adapter={adapter}", f"--property={name}", "--profile=smoke"]
    done = lenscheck("run", *arguments, source=locked_transformers())
    assert (done.status, done.result(key, name)["status"]) == (1, "failed")
