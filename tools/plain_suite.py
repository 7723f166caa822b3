"""The benchmark's baseline: the same checks as a plain Hypothesis suite, one model for each property and example."""

import gc
import json
import os
import time
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, seed, settings

from harness.checking.evaluate import Evaluator
from harness.core.options import Options
from harness.engine.sandbox import quieten
from harness.engine.session import Session
from harness.space.plan import rows
from harness.space.scope import Row

JOB = json.loads(os.environ.get("LENSCHECK_BENCHMARK", '{"architectures": [], "properties": []}'))


@pytest.mark.parametrize("name", JOB["properties"])
@pytest.mark.parametrize("key", JOB["architectures"])
def test_plain(key: str, name: str) -> None:
    session = Session(Options(no_known=True))
    origin = session.architectures.origin(key)
    space = origin.space(JOB["seed"])
    quieten()
    torch.set_num_threads(1)
    gc.freeze()
    compared, evaluator = [], Evaluator(origin, session.claims, session.ledger.refusals())

    @seed(JOB["seed"])
    @settings(
        max_examples=JOB["examples"],
        phases=[Phase.generate],
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(rows(space.knobs))
    def run(row: Row) -> None:
        compared.append(evaluator(space.case(row), [name]).verdicts[name].compared)

    started = time.perf_counter()
    run()
    with Path(JOB["log"]).open("a") as log:
        print(sum(compared), time.perf_counter() - started, file=log)
    assert len(compared) == JOB["examples"]
