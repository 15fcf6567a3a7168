"""The benchmark suite, without the peers that it would install."""

import json
import sys
from pathlib import Path

import pytest
from harness import run

SUITE = Path(__file__).parents[1] / "bench" / "run.py"

pytestmark = pytest.mark.exhaustive  # they compile an optimised library, and a second backend


def test_the_sweep_measures_only_the_rows_that_are_asked_for(tmp_path):
    options = "--rows", "strided tensor, odd|as a value, small", "--turns", 1, "--json"
    printed = run(sys.executable, SUITE, "sweep", *options, "--directory", tmp_path).stdout
    result = json.loads(printed)["suites"]["sweep"]["result"]
    assert list(result) == ["A strided tensor, odd", "A tensor as a value, small"]
    assert all(figures["ratio"] > 0 for figures in result.values())


def test_the_suite_saves_its_figures_and_judges_only_what_it_measured(tmp_path):
    suites = "c", "torch", "overlap"
    options = "--no-peers", "--turns", 1, "--sizes", 8, "--directory", tmp_path
    printed = run(sys.executable, SUITE, *suites, *options).stdout
    c, torch, overlap = (
        json.loads((tmp_path / f"{name}.json").read_text())["result"] for name in suites
    )
    for result in (c, torch):
        echo, burst = (result[kind][0]["backends"]["stagewire"] for kind in ("echoes", "bursts"))
        assert 0 < echo["p50_us"] < 2 * echo["slowest_us"]
        assert burst["latency_us"] > 0
    assert c["echoes"][0]["line"]["latency_us"] > 0
    assert overlap["a pending receive"]["gloo"]["ratio"] > 0

    rows = [line[2:-2].split(" | ") for line in printed.partition("## Targets")[2].splitlines()]
    targets = {row[0]: row[2:] for row in rows}
    backends = torch["echoes"][0]["backends"]
    ratio = backends["gloo"]["latency_us"] / backends["stagewire"]["latency_us"]
    measured, verdict = targets["`dist.send` against Gloo, 8 B"]
    assert float(measured.removesuffix("x")) == pytest.approx(ratio, abs=0.01)
    assert verdict == ("met" if ratio >= 10 else "**missed**")
    assert targets["`dist.send` against Gloo, 1 MiB"] == ["", "not measured"]
