"""The store and the worker protocol under crashes, lost answers and repeated calls.

One state machine runs for each way in which workers get their jobs, and one with a user who steers.
It records the cases that it reaches, and the test fails if a scenario misses one of its own.
"""

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis.stateful import run_state_machine_as_test
from protocol_machine import SCENARIOS, Protocol
from steering_machine import Steered


@pytest.mark.parametrize("name", SCENARIOS)
def test_nothing_is_lost_doubled_or_stuck(database_url, name):
    scenario, reached = SCENARIOS[name], set()
    machine = Steered if name == "steering" else Protocol
    run_state_machine_as_test(
        lambda: machine(database_url, name, reached),
        settings=settings(
            max_examples=scenario.examples,
            stateful_step_count=50,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        ),
    )
    assert scenario.must_reach <= reached
