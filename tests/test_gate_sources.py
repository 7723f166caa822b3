"""Which commit the gate takes for the base, and which TransformerLens every command imports."""

import sys

import pytest
from checkouts import Checkout, order_of_a_set

from harness.cli import main
from harness.engine import checkout as under_test
from harness.engine.pool import Pool
from harness.gate import sources


@pytest.fixture
def repository(tmp_path, monkeypatch):
    repository = Checkout(tmp_path / "tl")
    repository.append("transformer_lens/__init__.py", "")
    repository.git("init", "-q", "-b", "main")
    repository.commit()
    monkeypatch.chdir(repository.folder)
    for name in ("GITHUB_BASE_REF", "GITHUB_STEP_SUMMARY", "PYTHONPATH"):
        monkeypatch.delenv(name, raising=False)
    return repository


def publish(repository, remote, branch):
    """As if the present commit had been fetched from that branch."""
    if remote not in repository.git("remote").split():
        repository.git("remote", "add", remote, str(repository.folder))
    repository.git("update-ref", f"refs/remotes/{remote}/{branch}", "HEAD")
    return repository.git("rev-parse", "HEAD")


@pytest.mark.parametrize("branch", ["main", "dev", "dev-4.x"])
def test_commits_on_a_local_target_branch_are_the_change(repository, tmp_path, branch):
    publish(repository, "origin", "main")
    repository.git("checkout", "-qB", branch)
    repository.commit()
    published = publish(repository, "origin", branch)
    repository.commit()
    publish(repository, "origin", "dev-my-idea")
    base, _ = sources.both_sides(None, None, tmp_path)
    assert (base.commit, f"origin/{branch} " in base.label) == (published, True)


def test_upstream_goes_before_a_fork_that_has_the_commits(repository, tmp_path):
    published = publish(repository, "upstream", "main")
    repository.commit()
    publish(repository, "origin", "main")
    assert sources.both_sides(None, None, tmp_path)[0].commit == published


def test_the_nearest_local_branch_serves_without_remotes_unless_the_pr_names_one(repository, tmp_path, monkeypatch):
    oldest = repository.git("rev-parse", "HEAD")
    repository.git("checkout", "-qb", "dev")
    newer = repository.commit()
    repository.git("checkout", "-qb", "feature")
    repository.commit()
    assert sources.both_sides(None, None, tmp_path)[0].commit == newer
    monkeypatch.setenv("GITHUB_BASE_REF", "main")
    assert sources.both_sides(None, None, tmp_path)[0].commit == oldest


def test_a_commit_is_never_compared_with_itself_in_silence(repository, tmp_path, capsys):
    (tmp_path / "comment.md").write_text("Nothing new.")
    assert main(["gate", "--markdown", str(tmp_path / "comment.md")]) == 2
    assert "with no change on top" in capsys.readouterr().err
    assert "could not be completed" in (tmp_path / "comment.md").read_text()
    assert "are the same" in sources.remarks(*sources.both_sides("HEAD", "main", tmp_path))[0]
    repository.append("uv.lock", "another transformers")
    uncommitted, lock = sources.remarks(*sources.both_sides(None, None, tmp_path))
    assert "only uncommitted changes" in uncommitted
    assert "uv.lock differs" in lock


@pytest.mark.parametrize("ref", ["no-such-ref", "--output=x"])
def test_a_bad_ref_is_a_usage_error(repository, capsys, ref):
    assert main(["gate", f"--base={ref}"]) == 2
    assert f"--base {ref} is neither a folder" in capsys.readouterr().err


def test_the_enclosing_checkout_is_imported_unless_pythonpath_names_another(repository, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.setattr(sys, "path", [])
    monkeypatch.chdir(repository.folder / "transformer_lens")
    under_test.prefer_checkout()
    assert sys.path == [str(repository.folder)]
    sys.path.clear()
    monkeypatch.setenv("PYTHONPATH", str(Checkout(tmp_path / "other").copy_package(repository.folder).folder))
    under_test.prefer_checkout()
    assert sys.path == []


def test_a_transformerlens_that_lacks_the_bridge_is_named_as_the_cause(lenscheck, repository):
    done = lenscheck("run", "-n", "1", cwd=repository.folder)
    assert done.status == 2
    assert "this TransformerLens is not 4.0 or later" in done.text


def test_the_head_is_imported_even_if_only_the_hub_catalogue_changed(lenscheck, repository):
    aliases = "transformer_lens/tools/model_registry/data/model_aliases.json"
    repository.append(aliases, '{"gpt2": []}')
    repository.append("transformer_lens/__init__.py", f"import json\njson.load(open({aliases!r}))['gpt2']\n")
    repository.commit()
    repository.edit(aliases, "gpt2", "gpt-2")
    done = lenscheck("gate", cwd=repository.folder)
    assert done.status == 2
    assert "TransformerLens does not import: KeyError" in done.text


def test_both_sides_go_through_a_set_in_the_same_order():
    """Gemma 3's rotary hooks hold the value for whichever layer type HF takes last from one."""
    with Pool(1) as base, Pool(1) as head:
        assert base.call(order_of_a_set) == head.call(order_of_a_set)
