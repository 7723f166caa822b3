"""A finding's script as a test that TransformerLens could merge. The script is only parsed, never run."""

import ast
import re
import textwrap

from harness.core.errors import UsageError
from harness.core.outcomes import TOLERANCE
from harness.core.results import Finding

_LINE_LENGTH = 100  # TL's setting for black.
_MOST_IN_NAME = 85

_ASSERTION = f"""
tolerance = {TOLERANCE} * max(float(expected.abs().max()), 1.0)
torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance, check_dtype=False)
"""


def regression_test(finding: Finding) -> str:
    """Helpers stay at the top level. The steps become one test, which leaves torch's grad mode as it found it."""
    try:
        statements = _ForPython310().visit(ast.parse(finding.script)).body
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"the saved case's script is damaged: {error}") from error
    statements = [node for node in statements if ast.unparse(node) != "torch.set_grad_enabled(False)"]
    shared = _names_that_helpers_need(statements)
    top = [node for node in statements if _belongs_at_top(node, shared)]
    steps = [node for node in statements if node not in top]
    if not steps:
        raise UsageError("the saved case holds no script")
    if not ast.unparse(steps[-1]).startswith(("torch.testing.", "assert ")):
        top, steps = _with_assertion(finding, top, steps)
    (test,) = ast.parse(f"@torch.no_grad()\ndef {_test_name(finding)}(): pass").body
    assert isinstance(test, ast.FunctionDef)
    test.body = [ast.Expr(ast.Constant(finding.claim or f"{finding.property} holds.")), *steps]
    for function in (node for node in [*top, test] if isinstance(node, ast.FunctionDef)):
        _wrap_docstring(function)
    title = ast.Expr(ast.Constant(f"Regression test for {finding.architecture}, on a tiny model."))
    return _formatted(ast.unparse(ast.Module([title, *top, test], [])))


def _test_name(finding: Finding) -> str:
    """Such as `test_gpt_neox_builds_with_attention_bias_false`."""
    family = re.sub(r"(For[A-Z]\w*|(With)?LMHead\w*|Model)$", "", finding.architecture)
    subject = finding.property if finding.property == "builds" else finding.symptom.partition(":")[0]
    hook = f"at {finding.where.rpartition('.')[2]}" if finding.where and finding.property.startswith("hook") else ""
    name, link = f"test {family} {subject} {hook}"[:_MOST_IN_NAME], "with"
    for field, value in (finding.config | finding.settings).items():
        longer = f"{name} {link} {field.rpartition('.')[2]} {value if isinstance(value, bool | str) else ''}"
        if field != "weight_seed" and len(longer) <= _MOST_IN_NAME:
            name, link = longer, "and"
    return "_".join(re.findall("[a-z0-9]+", name.lower()))


def _names_that_helpers_need(statements: list[ast.stmt]) -> set[str]:
    needed: set[str] = set()
    for helper in (node for node in statements if isinstance(node, ast.FunctionDef | ast.ClassDef)):
        names = [node for node in ast.walk(helper) if isinstance(node, ast.Name)]
        own = {name.id for name in names if isinstance(name.ctx, ast.Store)}
        own |= {node.arg for node in ast.walk(helper) if isinstance(node, ast.arg)}
        needed |= {name.id for name in names} - own
    return needed


def _belongs_at_top(node: ast.stmt, shared: set[str]) -> bool:
    if isinstance(node, ast.Assign):
        return ast.unparse(node.targets[0]) in shared
    return isinstance(node, ast.Import | ast.ImportFrom | ast.FunctionDef | ast.ClassDef)


def _with_assertion(
    finding: Finding, top: list[ast.stmt], steps: list[ast.stmt]
) -> tuple[list[ast.stmt], list[ast.stmt]]:
    """A crash's script ends by calling its probe. Once the crash is fixed, the answer should be right too."""
    *setup, last = steps
    called = ast.unparse(last).partition("(")[0]
    helpers = {node.name: node for node in top if isinstance(node, ast.FunctionDef)}
    probe = helpers.get(called)
    if probe and _returns_both_sides(probe):
        return top, setup + ast.parse(
            f"actual, expected = map(torch.as_tensor, {ast.unparse(last)}[:2]){_ASSERTION}"
        ).body
    if probe and len(probe.body) == 1 and ast.get_docstring(probe):  # It only named what the set-up must survive.
        top, steps = [node for node in top if node is not probe], setup
    defined = {ast.unparse(target) for node in steps if isinstance(node, ast.Assign) for target in node.targets}
    maker = next((name for name in ("new_hf", "build") if name in helpers), None)  # Scripts of 0.2 say `build`.
    if maker is None or "bridge" not in defined:
        return top, steps
    if "logits" in defined and probe not in top:  # The comparison runs the bridge itself.
        steps = [node for node in steps if not ast.unparse(node).startswith("logits = ")]
    lines = [f"hf = {maker}()"] * ("hf" not in defined) + _inputs(finding) * ("x" not in defined)
    first = "" if finding.architecture == "TransformerLensNative" else "[0]"
    view = ".log_softmax(-1)" if finding.mode == "compat" else ""  # Compatibility mode may shift all logits.
    lines += [f"actual = bridge(x, **kw){view}", f"expected = hf(x, **kw){first}{view}", _ASSERTION]
    return top, steps + ast.parse("\n".join(lines)).body


def _returns_both_sides(probe: ast.FunctionDef) -> bool:
    last = probe.body[-1]
    return isinstance(last, ast.Return) and isinstance(last.value, ast.Tuple) and len(last.value.elts) in (2, 3)


def _inputs(finding: Finding) -> list[str]:
    """For a script that crashed before it needed any."""
    tokens, media = "torch.tensor([[7, 8, 9]])", finding.case.media
    x = tokens
    if media and not media.prompt and media.noise:  # Pixels or audio in place of tokens.
        x = f"torch.randn({[1, *next(iter(media.noise.values()))[1:]]})"
    has_decoder = any(re.search(r"decoder_(layers|start)|^decoder\.", name) for name in finding.case.facts())
    return [f"x = {x}", f"kw = {{'decoder_input_ids': {tokens}}}" if has_decoder else "kw = {}"]


class _ForPython310(ast.NodeTransformer):
    """Scripts of 0.2 pass `action` to catch_warnings, which takes it only from Python 3.11."""

    def visit_With(self, node: ast.With) -> ast.AST:
        for call in (item.context_expr for item in node.items):
            if isinstance(call, ast.Call) and ast.unparse(call.func) == "warnings.catch_warnings":
                for action in [word for word in call.keywords if word.arg == "action"]:
                    call.keywords.remove(action)
                    node.body[:0] = ast.parse(f"warnings.simplefilter({ast.unparse(action.value)})").body
        return self.generic_visit(node)


def _wrap_docstring(function: ast.FunctionDef) -> None:
    """black leaves long docstrings as they are."""
    if text := ast.get_docstring(function):
        lines = textwrap.wrap(text, _LINE_LENGTH - len('    """' + '"""'), break_long_words=False)
        function.body[0] = ast.Expr(ast.Constant("\n    ".join(lines) + "\n    " * (len(lines) > 1)))


def _formatted(source: str) -> str:
    """By the installed black and isort, which in a TL checkout are the versions that its CI checks with."""
    import black
    import isort

    source = re.sub(r"^( +)\((\w+(, \w+)+)\) = ", r"\1\2 = ", source, flags=re.M)  # Python 3.10 adds the brackets.
    ordered = isort.code(source, profile="black", known_first_party=["transformer_lens"])
    return black.format_str(ordered, mode=black.Mode(line_length=_LINE_LENGTH))
