"""TransformerLens's lock file pins an older transformers, in which some of HF's models behave differently."""

import pytest

from conftest import BROKEN
from harness.findings.ledger import PACKAGED, read_ledger
from tools.releases import locked_transformers

pytestmark = pytest.mark.slow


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


def test_the_entries_for_a_single_row_do_not_cover_a_mixer_that_ignores_every_mask(lenscheck):
    arguments = ["--arch=Qwen3NextForCausalLM", f"--adapter={BROKEN}:MixerIgnoresMask", "--property=padding"]
    done = lenscheck("run", *arguments, "--profile=smoke", source=locked_transformers())
    assert (done.status, done.result("Qwen3NextForCausalLM", "padding")["status"]) == (1, "failed")
