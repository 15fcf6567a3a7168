"""Runs the backend tests that ship in torch's wheel on Gloo, by our name, and under the switch.

Usage: run.py [PATTERN]. A test that passes on Gloo must not fail on Stagewire unless it is listed
in expected_failures.py, and one that is listed must fail in the way given there.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from expected_failures import EXPECTED

MODES = {
    "gloo": {"BACKEND": "gloo", "STAGEWIRE_REPLACE": ""},
    "name": {"BACKEND": "stagewire", "STAGEWIRE_REPLACE": ""},
    # Opens the tests that ask for Gloo by name.
    "switch": {"BACKEND": "gloo", "STAGEWIRE_REPLACE": "nccl,gloo"},
}
SETTINGS = {
    "WORLD_SIZE": "3",  # the fewest that the tests of subgroups accept
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "PYTORCH_PRINT_REPRO_ON_FAILURE": "0",
    "TORCH_FR_DUMP_ON_TIMEOUT": "0",
}


def run_mode(mode, pattern):
    """Maps each test's name to its outcome and the explanation."""
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory) / "outcomes.json"
        result = subprocess.run(
            [sys.executable, Path(__file__).resolve().with_name("one_mode.py"), file, pattern],
            env=os.environ | SETTINGS | MODES[mode],
            cwd=directory,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        if result.returncode != 0:
            sys.exit(f"{result.stdout[-5000:]}\n{mode}: the suite did not finish")
        outcomes = json.loads(file.read_text())
    counts = Counter(outcome for outcome, _ in outcomes.values())
    summary = (f"{counts[outcome]} {outcome}" for outcome in ("passed", "failed", "skipped"))
    print(f"{mode}: {', '.join(summary)}", flush=True)
    return outcomes


def problems_of(mode, outcomes, control):
    for name, (outcome, explanation) in outcomes.items():
        expected = EXPECTED[mode].get(name)
        if expected and outcome == "failed" and expected.symptom in explanation:
            print(f"  {name}: {expected.reason}")
        elif expected:
            yield f"{mode}: {name} {outcome}, but is listed as {expected}\n{explanation}"
        elif outcome == "failed" and control[name][0] != "failed":
            yield f"{mode}: {name} failed\n{explanation}"


def main(pattern=""):
    control = run_mode("gloo", pattern)
    if not any(outcome == "passed" for outcome, _ in control.values()):
        sys.exit("no test passed on Gloo, so there is nothing to compare with")
    problems = []
    for mode, listed in EXPECTED.items():
        outcomes = run_mode(mode, pattern)
        problems += problems_of(mode, outcomes, control)
        if not pattern:
            unknown = listed.keys() - outcomes.keys()
            problems += (
                f"{mode}: {name} is listed, but torch has no such test" for name in unknown
            )
    sys.exit("\n".join(problems) or None)


main(*sys.argv[1:])
