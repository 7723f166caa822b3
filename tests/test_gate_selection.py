"""What the gate selects, on a small tree that is laid out like TransformerLens."""

import ast

import pytest
from checkouts import ADAPTERS, Checkout

from harness.core.errors import UsageError
from harness.core.options import Options
from harness.gate.changes import changed_files
from harness.gate.selection import select
from harness.gate.side_effects import acts_on_import
from tools.releases import release

MODULE = ADAPTERS.replace("/", ".")
FACTORY = "transformer_lens/factories/architecture_adapter_factory.py"
ALIASES = "transformer_lens/tools/model_registry/data/model_aliases.json"
SHARED = "transformer_lens/ActivationCache.py"
FILES = {
    "transformer_lens/__init__.py": "",
    SHARED: 'class ActivationCache:\n    """Holds activations."""\n',
    ALIASES: '{"gpt2": []}',
    FACTORY: 'SUPPORTED_ARCHITECTURES = {"One": OneAdapter, "Two": TwoAdapter}\n',
    f"{ADAPTERS}/__init__.py": "from .one import OneAdapter\nfrom .two import TwoAdapter\n",
    f"{ADAPTERS}/one.py": 'class OneAdapter(ArchitectureAdapter):\n    """Scale: 1."""\n',
    f"{ADAPTERS}/two.py": "class TwoAdapter(ArchitectureAdapter):\n    pass\n",
    f"{ADAPTERS}/_helper.py": "SCALE = 1\n",
}
LINEAGES = {key: [f"{MODULE}.{key.lower()}:{key}Adapter", "base:ArchitectureAdapter"] for key in ("One", "Two")}


class Change:
    def __init__(self, folder):
        self.base, self.head = Checkout(folder / "base"), Checkout(folder / "head")
        for path, text in FILES.items():
            self.given(path, text)

    def given(self, path, text):
        self.base.append(path, text)
        self.head.append(path, text)

    def selection(self, before=LINEAGES, after=LINEAGES):
        folders = self.base.folder, self.head.folder
        return select(changed_files(*folders), *folders, before, after)


@pytest.fixture
def change(tmp_path):
    return Change(tmp_path)


def test_prose_and_the_hub_catalogue_select_nothing(change):
    change.given("transformer_lens/patching.py", "f.__doc__ = f.__doc__ + 'A note.'\n")
    change.head.append(f"{ADAPTERS}/one.py", "# A remark.\n")
    change.head.append(f"{ADAPTERS}/AGENTS.md", "Words.\n")
    change.head.edit(SHARED, "Holds", "Keeps")
    change.head.edit(ALIASES, "[]", '["gpt2-small"]')
    selection = change.selection()
    assert (selection.reasons, selection.doubt, selection.remarks) == ({}, None, [])


@pytest.mark.parametrize(("path", "old", "new"), [(ALIASES, "[]", "[],"), (f"{ADAPTERS}/_helper.py", "=", "= =")])
def test_a_file_that_does_not_parse_is_no_pass(change, path, old, new):
    change.head.edit(path, old, new)
    with pytest.raises(UsageError, match=f"{path} does not"):
        change.selection()


@pytest.mark.parametrize("reading", ["type(self).__doc__", "inspect.getdoc(self)", "getattr(self, '__doc__')"])
def test_a_docstring_that_code_may_read_is_code(change, reading):
    change.given(SHARED, f"def scale(self):\n    return {reading}\n")
    change.head.edit(f"{ADAPTERS}/one.py", "Scale: 1", "Scale: 2")
    assert list(change.selection().reasons) == ["One"]


@pytest.mark.parametrize(
    "loading",
    [
        "from ._helper import SCALE",
        f"importlib.import_module('{MODULE}._helper')",
        "importlib.import_module('._helper', __package__)",
        "importlib.import_module(f'._{name}', package=__package__)",
        "__import__(name)",
    ],
)
@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_helper_selects_whoever_loads_it_inside_a_function(change, loading, is_deleted):
    change.given(f"{ADAPTERS}/two.py", f"def scale(name):\n    {loading}\n")
    change.head.edit(f"{ADAPTERS}/_helper.py", "1", "2")
    if is_deleted:
        (change.head.folder / ADAPTERS / "_helper.py").unlink()
    assert list(change.selection().reasons) == ["Two"]


def test_a_helper_without_a_visible_user_leaves_doubt(change):
    change.head.edit(f"{ADAPTERS}/_helper.py", "1", "2")
    assert "no import shows who uses" in change.selection().doubt


def test_an_adapter_that_alters_a_shared_class_leaves_doubt_about_the_others(change):
    change.head.append(f"{ADAPTERS}/one.py", "OneAdapter.supports_generation = False\n")
    assert change.selection().doubt is None
    change.head.append(f"{ADAPTERS}/one.py", "ArchitectureAdapter.supports_generation = False\n")
    selection = change.selection()
    assert (list(selection.reasons), selection.doubt) == (["One"], f"{ADAPTERS}/one.py runs code when it is imported")


@pytest.mark.parametrize(
    ("source", "acts"),
    [
        ("import torch\nlog = logging.getLogger(__name__)\nf = lambda: patch()", False),
        ("class A(B):\n    x: int = 1\n    @property\n    def f(self):\n        B.y = 2", False),
        ("if TYPE_CHECKING:\n    import torch", False),
        ("patch()", True),
        ("unused = patch()", True),
        ("TABLE['key'] = 1", True),
        ("NAMES += ['key']", True),
        ("class A(B):\n    B.x = 1", True),
        ("class A(B):\n    pass\nA.table['key'] = 1", True),
        ("@register\ndef f(): pass", True),
        ("def f(x=patch()): pass", True),
        ("try:\n    import torch\nexcept ImportError:\n    del B.x", True),
    ],
)
def test_what_counts_as_acting_on_import(source, acts):
    assert acts_on_import(ast.parse(source)) is acts


def test_a_new_adapter_selects_only_itself_and_is_remarked_on_until_it_is_registered(change):
    change.head.append(f"{ADAPTERS}/three.py", "class ThreeAdapter(ArchitectureAdapter):\n    pass\n")
    change.head.append(f"{ADAPTERS}/__init__.py", "from .three import ThreeAdapter\n")
    forgotten = change.selection()
    assert (forgotten.reasons, forgotten.doubt) == ({}, None)
    assert "ThreeAdapter" in forgotten.remarks[0] and "not in SUPPORTED_ARCHITECTURES" in forgotten.remarks[0]
    change.head.edit(FACTORY, "{", '{"Three": ThreeAdapter, ')
    registered = change.selection(after=LINEAGES | {"Three": [f"{MODULE}.three:ThreeAdapter", "base:Base"]})
    assert (list(registered.reasons), registered.remarks) == (["Three"], [])


def test_in_transformerlens_a_file_selects_all_that_use_it(tmp_path):
    from harness.engine.session import Session

    base, lineages = release("4.5.0"), Session(Options()).survey().adapters
    head = Checkout(tmp_path).copy_package(base)

    def selected():
        return set(select(changed_files(base, head.folder), base, head.folder, lineages, lineages).reasons)

    head.edit("transformer_lens/model_bridge/transformer_bridge.py", '"""', '"""In other words: ')
    head.append("transformer_lens/model_bridge/generalized_components/mpt_alibi_attention.py", "LIMIT = 1\n")
    assert selected() == {"MptForCausalLM", "MPTForCausalLM"}
    head.append(SHARED, "LIMIT = 1\n")
    assert selected() == set(lineages)
