"""The tests of torch 2.16 that pass on Gloo and may fail on Stagewire, by mode.

Only two reasons count: the test compares Gloo's own wording, or a name that a plugin cannot safely
take.
"""

from typing import NamedTuple


class Failure(NamedTuple):
    symptom: str  # part of the error, so that another cause is not excused
    reason: str


def _wording(pattern):
    return Failure(f'{pattern}" does not match "stagewire: ', "it compares Gloo's own wording")


def _name(asked):
    return Failure(
        f"'custom' != '{asked}'",
        "DDP logs the name of the group's C++ type. A plugin's is \"custom\", and one that is "
        "filed as Gloo is cast to Gloo's class",
    )


EXPECTED = {
    "name": {"test_ddp_logging_data_cpu": _name("stagewire")},
    "switch": {
        "test_barrier_timeout_full_group": _wording(" (Timed out|closed|timeout) "),
        "test_ddp_logging_data_cpu": _name("gloo"),
        "test_monitored_barrier_gloo": _wording(""),
        "test_monitored_barrier_gloo_rank_0_timeout": _wording("timed out in monitoredBarrier"),
        "test_monitored_barrier_gloo_subgroup": _wording("failed to pass monitoredBarrier"),
    },
}
