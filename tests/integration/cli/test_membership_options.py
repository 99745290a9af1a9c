"""The options of the commands for trust and admission."""

import json
from pathlib import Path

import pytest

from support.peers import Sender
from vera_tools.local_relay import LocalRelay

KEY = Sender().key


class LocalWitness(LocalRelay):
    command = "witness"


@pytest.mark.parametrize(
    ("flag", "setting"), [("--operator", "operators"), ("--legacy-operator", "legacyOperators")]
)
def test_operator_is_stored_under_its_setting(vera, flag, setting):
    assert vera()("trust", flag, KEY)["operators"] == [KEY]
    assert json.loads((vera().directory / "trust.json").read_text())[setting] == [KEY]


@pytest.mark.parametrize(("flag", "field"), [("--root", "roots"), ("--operator", "operators")])
def test_remove_ends_trust_in_key(vera, flag, field):
    assert KEY in vera()("trust", flag, KEY)[field]
    assert KEY not in vera()("trust", "--remove", KEY)[field]


@pytest.mark.slow
def test_no_witnesses_clears_requirement(vera, tmp_path):
    with LocalWitness(tmp_path / "witness", f"--log={KEY}") as witness:
        assert vera()("trust", "--witness", witness.key)["witnesses"] == [witness.key]
    assert vera()("trust", "--no-witnesses")["witnesses"] == []


@pytest.mark.slow
class TestAdmission:
    @pytest.fixture
    def run_apply(self, team, vera):
        def run(*options, code=0):
            arguments = ("apply", "--url", team.relay.url, "--wait", 0, *options)
            return vera("applicant")(*arguments, code=code)

        return run

    def test_window_sets_time_to_answer(self, run_apply, vera):
        run_apply()
        vera("server")("admit", "--window", "2m")
        challenge = json.loads(Path(run_apply()["challenge_file"]).read_text())
        assert challenge["windowMs"] == 120_000

    def test_refuse_ends_application(self, run_apply, vera):
        vera("server")("admit", "--refuse", run_apply()["request"])
        assert run_apply(code=1)["stage"] == "refused"

    def test_restart_begins_new_application(self, run_apply, vera):
        first_request = run_apply()["request"]
        assert run_apply()["request"] == first_request
        vera("server")("admit", "--refuse", first_request)
        assert run_apply("--restart")["request"] != first_request
