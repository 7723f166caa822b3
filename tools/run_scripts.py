"""Run reproducers in an interpreter that has never imported the harness, paying for the imports once."""

import json
import multiprocessing
import os
import runpy
import subprocess
import sys
from pathlib import Path


def outcomes(scripts: list[Path], source: Path | None = None) -> list[str]:
    """For each script "passed", or the name of the exception that it raised."""
    environment = os.environ | ({"PYTHONPATH": str(source)} if source else {})
    command = [sys.executable, *["-P"] * (sys.version_info >= (3, 11)), __file__, *map(str, scripts)]
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def _outcome(script: str) -> str:
    sys.stderr = sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    try:
        runpy.run_path(script, run_name="__main__")
    except Exception as error:
        return type(error).__name__
    return "passed"


if __name__ == "__main__":
    os.environ |= {"OMP_NUM_THREADS": "1", "PIP_DRY_RUN": "1", "PIP_NO_INDEX": "1"}  # TL may try to install.
    import transformer_lens.model_bridge.sources  # noqa: F401

    sys.modules["harness"] = None  # type: ignore[assignment]
    with multiprocessing.get_context("fork").Pool(maxtasksperchild=1) as pool:
        print(json.dumps(pool.map(_outcome, sys.argv[1:], chunksize=1)))
