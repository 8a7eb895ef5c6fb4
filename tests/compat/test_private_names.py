"""A private name that torch drops costs speed, or one feature with a message that names it."""

import json
import os
import subprocess
import sys

import pytest

from builder.ninja import ROOT

pytestmark = pytest.mark.slow


def test_without_each_name():
    environment = {**os.environ, "DDPNORM_BACKEND": "auto", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-m", "tests.compat.without_a_name"]
    output = subprocess.check_output(command, cwd=ROOT, env=environment, text=True)
    outcomes = json.loads(output.splitlines()[-1])

    whole = outcomes.pop("")
    assert set(whole["features"].values()) == {"exact"}
    assert not [warning for warning in whole["warnings"] if "ddpnorm" in warning]
    assert "torch._C._dynamo.guards.TensorGuards" in outcomes and len(outcomes) > 30
    problems = {}
    for name, outcome in outcomes.items():
        lost = {feature: why for feature, why in outcome["features"].items() if why != "exact"}
        is_named = any(name in message for message in (*outcome["warnings"], *lost.values()))
        if lost and (not is_named or lost.keys() & {"training", "evaluation"}):
            problems[name] = lost
    assert problems == {}
