import inspect

from broken_adapters import Llama

from harness.core.options import Options
from harness.engine.fuzzing import Turn
from harness.engine.session import Session


class Branching(Llama):
    def prepare_model(self, hf_model):
        if hf_model.config.mlp_bias:
            self.note = "reachable"
        if self.cfg.n_layers > 1000:
            self.note = "out of reach"


def test_a_turn_of_fuzzing_lists_the_lines_that_never_ran():
    session = Session(Options(arch=("llama",), property=("builds",)), adapter=Branching)
    *_, report = session.check("LlamaForCausalLM", turn=Turn(seed=1, seconds=8))
    source = inspect.findsource(Branching)[0]
    assert [source[n - 1].strip() for n in report.coverage.unexecuted[__file__]] == ['self.note = "out of reach"']


def test_a_turn_that_ends_before_some_properties_is_no_error():
    session, sizes = Session(Options(property=("hf_parity", "loss"))), set()  # `loss` runs on few of the cases.
    for seed in range(3):
        *_, report = session.check("LlamaForCausalLM", turn=Turn(seed=seed, seconds=0.01))
        assert {result.status for result in report.results} <= {"passed", "known", "not_applicable"}
        sizes.add(len(report.results))
    assert 0 < min(sizes) < len(session.properties)
