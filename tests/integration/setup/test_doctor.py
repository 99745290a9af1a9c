"""Each check of `vera doctor` passes on a new set-up, and fails once its subject is broken."""

import re
import shlex
import shutil
from dataclasses import replace

import pytest

from support.councils import build_charter_toml
from vera import Node, limits
from vera.sync import session
from vera.system.clock import get_time_ms
from vera_tools.hooks.command import Client, stop_daemon
from vera_tools.hooks.settings import read_hook_settings, write_hook_settings
from vera_tools.local_relay import LocalRelay
from vera_tools.protect.store import StateFile

ALL_CHECKS = ["key", "service", "relay", "clock", "policy", "council", "agent", "settings", "hook"]


@pytest.fixture
def setup(workstation):
    return workstation.run_init()


def list_failures(workstation):
    checks = workstation.vera("doctor", code=1)["checks"]
    failures = {check["name"]: check for check in checks if not check["ok"]}
    assert all(check["fix"] for check in failures.values())
    return failures


def list_warnings(workstation):
    checks = workstation.vera("doctor")["checks"]
    return {check["name"]: check for check in checks if check["status"] == "warning"}


def apply_fix(workstation, check):
    """Run the command that the fix of `check` names, after which every check must pass."""
    workstation.vera(*shlex.split(re.search("`vera (.*?)`", check["fix"])[1]))
    workstation.vera("doctor")


def edit_policy(workstation, old_text, new_text):
    path = workstation.directory / "policy.toml"
    assert old_text in path.read_text()
    path.write_text(path.read_text().replace(old_text, new_text, 1))


def test_missing_key_fails_and_is_not_created(workstation):
    assert "vera init" in list_failures(workstation)["key"]["fix"]
    assert not workstation.directory.exists()


def test_directory_without_setup_fails(workstation):
    workstation.vera("id")
    assert list(list_failures(workstation)) == ["relay", "policy", "clients"]


def test_damaged_key_file_fails(workstation):
    workstation.vera("id")
    (workstation.directory / "identity.json").write_text("{")
    assert "identity.json" in list_failures(workstation)["directory"]["message"]


def test_fix_names_a_directory_that_is_not_the_default(workstation, monkeypatch):
    monkeypatch.setenv("VERA_DIR", str(workstation.root / "other"))
    assert f"--dir {workstation.directory}" in list_failures(workstation)["key"]["fix"]


def test_test_command_touches_nothing(workstation):
    assert "ran" in workstation.vera.run_text("doctor", "--test-approval").stdout
    assert not workstation.directory.exists()


@pytest.mark.slow
class TestChecks:
    def test_every_clients_hook_is_proven_without_a_proposal(self, workstation):
        workstation.require_passphrase()
        (workstation.home / ".codex").mkdir()
        trust_toml = f'[projects."{workstation.repository}"]\ntrust_level = "trusted"\n'
        (workstation.home / ".codex" / "config.toml").write_text(trust_toml)
        (workstation.home / ".gemini").mkdir()
        trust_json = f'{{"{workstation.repository}": "TRUST_FOLDER"}}'
        (workstation.home / ".gemini" / "trustedFolders.json").write_text(trust_json)
        options = [f"--client={client}" for client in Client]
        workstation.run_init(*options, "--passphrase-file", workstation.passphrase_file)
        checks = workstation.vera("doctor")["checks"]
        assert list(dict.fromkeys(check["name"] for check in checks)) == ALL_CHECKS
        assert {check["status"] for check in checks} == {"ok"}
        assert [check["agent"] for check in checks if check["name"] == "hook"] == list(Client)
        assert workstation.vera("proposals", "--all") == []

    def test_unlocked_key(self, workstation, setup):
        assert list(list_warnings(workstation)) == ["key"]
        workstation.require_passphrase()
        assert "vera lock" in list_failures(workstation)["key"]["fix"]

    def test_stopped_service(self, workstation, setup):
        workstation.vera("service", "stop")
        failures = list_failures(workstation)
        assert list(failures) == ["service", "relay"]
        with LocalRelay(workstation.directory, "--port", setup["url"].rpartition(":")[2]):
            assert "other means" in list_warnings(workstation)["service"]["message"]
        apply_fix(workstation, failures["relay"])

    def test_wrong_clock(self, workstation, setup, monkeypatch):
        monkeypatch.setattr(session, "get_time_ms", lambda: get_time_ms() + limits.DAY_MS)
        assert "ahead of" in list_failures(workstation)["clock"]["message"]

    def test_invalid_policy(self, workstation, setup):
        edit_policy(workstation, "unmatched", "unmached")
        assert list(list_failures(workstation)) == ["policy"]
        (workstation.directory / "policy.toml").unlink()
        apply_fix(workstation, list_failures(workstation)["policy"])

    def test_observing_policy(self, workstation, setup):
        edit_policy(workstation, '"enforce"', '"observe"')
        assert "only observes" in list_warnings(workstation)["policy"]["message"]

    def test_policy_without_test_commands_causes_no_proposal(self, workstation, setup):
        edit_policy(workstation, '["default"]', "[]")
        edit_policy(workstation, 'unmatched = "allow"', 'unmatched = "require_approval"')
        assert "hook" in list_warnings(workstation)
        assert workstation.vera("proposals", "--all") == []

    def test_policy_with_unknown_rule_or_council(self, workstation, setup):
        edit_policy(workstation, '"deploy"', '"release"')
        assert "release" in list_failures(workstation)["council"]["message"]
        edit_policy(workstation, setup["council"], "0" * 64)
        assert "not trusted" in list_failures(workstation)["council"]["message"]

    def test_charter_without_wildcard(self, workstation, setup):
        charter_toml = build_charter_toml(
            {"me": (setup["agentId"], "human")}, "[rules.deploy]\napprovals = 1", ""
        )
        with Node(workstation.directory) as node:
            amendment = node.councils.propose_amendment(None, charter_toml)
            node.vote(amendment.posted.digest, "yes")
        failures = list_failures(workstation)
        assert list(failures) == ["agent"] and "proposers" in failures["agent"]["fix"]

    def test_revoked_agent(self, workstation, setup):
        workstation.vera("revoke", "--agent", "claude-code", "--yes")
        failure = list_failures(workstation)["agent"]
        assert "revoked" in failure["message"]
        stop_daemon(setup["agents"][0]["dir"])
        shutil.rmtree(setup["agents"][0]["dir"])
        assert "has no key" in list_failures(workstation)["agent"]["message"]
        apply_fix(workstation, failure)

    def test_deleted_settings(self, workstation, setup):
        (workstation.repository / ".claude" / "settings.local.json").unlink()
        failures = list_failures(workstation)
        assert list(failures) == ["settings"]
        apply_fix(workstation, failures["settings"])

    def test_hook_that_does_not_enforce_the_policy(self, workstation, setup):
        state_file = StateFile(workstation.directory, Client.CLAUDE_CODE)
        state = state_file.read_state()
        messages_by_command = {
            "exit 0": "did not deny",
            "echo broken >&2; exit 2": "blocked `pwd`: broken",
            "read -r event; case $event in *pwd*) exit 0;; esac; exit 1": "did not deny",
        }
        for command, message in messages_by_command.items():
            protections = [replace(state.protections[0], hook_command=command)]
            state_file.write_state(replace(state, protections=protections))
            failure = list_failures(workstation)["hook"]
            assert message in failure["message"]
        apply_fix(workstation, failure)

    def test_hook_that_reads_another_policy(self, workstation, setup):
        agent_directory = workstation.directory / "agents" / "claude-code"
        other_path = (workstation.directory / "policy.toml").copy(workstation.home / "other.toml")
        settings = replace(read_hook_settings(agent_directory), policy_file=other_path)
        write_hook_settings(agent_directory, settings)
        failure = list_failures(workstation)["hook"]
        assert "other.toml" in failure["message"]
        apply_fix(workstation, failure)

    def test_installed_client_without_protection(self, workstation, setup):
        workstation.install_client("opencode")
        warning = list_warnings(workstation)["clients"]
        assert "opencode" in warning["message"]
        apply_fix(workstation, warning)
        assert "clients" not in list_warnings(workstation)

    def test_deleted_repository(self, workstation, setup):
        workstation.enter_directory(workstation.home)
        shutil.rmtree(workstation.repository)
        assert "--remove" in list_failures(workstation)["settings"]["fix"]
