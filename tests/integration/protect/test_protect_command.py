"""`vera protect` as a user runs it."""

import json
import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from support.cli import Cli
from support.protection import Machine, create_council
from support.requirements import require_dependency
from vera import InputError, Node
from vera_tools.protect.privileges import act_as_owner, use_original_privileges

pytestmark = pytest.mark.slow


@pytest.fixture
def own_machine(team, tmp_path):
    team.root.join(team.relay.url)
    return Machine(tmp_path / "machine", team.root)


def run_protect(machine, *arguments, **options):
    environment = {"HOME": str(machine.home), "PATH": os.environ["PATH"]}
    cli = Cli(machine.admin.directory)
    return cli("protect", *arguments, cwd=machine.repository, env=environment, **options)


def test_locked_admin_needs_passphrase_only_for_new_agent(own_machine, tmp_path):
    council_id = create_council(own_machine.admin)
    passphrase_option = ("--passphrase-file", tmp_path / "passphrase")
    passphrase_option[1].write_text("a long test passphrase\n")
    Cli(own_machine.admin.directory)("lock", *passphrase_option)
    original = own_machine.take_snapshot()
    assert run_protect(own_machine, "cursor", code=1)["error"]["kind"] == "key_locked"
    assert own_machine.take_snapshot() == original

    result = run_protect(own_machine, "cursor", "--wait", "2m", *passphrase_option)
    assert (result["problems"], result["wait_seconds"]) == ([], 120)
    assert result["changed"] == result["files"]
    hooks = json.loads((own_machine.repository / ".cursor/hooks.json").read_text())["hooks"]
    assert hooks["preToolUse"][0]["command"] == result["hook_command"]
    with Node(result["dir"]) as agent:
        assert agent.key == result["agentId"]
        assert agent.post("hello").published
        assert agent.councils.list_trusted_ids() == [council_id]

    assert run_protect(own_machine, "cursor")["changed"] == []
    assert run_protect(own_machine, "cursor", "--remove")["removed"]
    assert not run_protect(own_machine, "cursor", "--remove")["removed"]
    assert own_machine.take_snapshot() == original


def test_charter_without_agent_as_proposer_is_reported(own_machine):
    create_council(own_machine.admin, proposers="")
    result = run_protect(own_machine, "cursor")
    [problem] = result["problems"]
    assert problem["kind"] == "not_a_proposer"
    assert result["agentId"] in problem["fix"]


def test_missing_council_is_reported(own_machine):
    error = run_protect(own_machine, "cursor", code=2)["error"]
    assert error["kind"] == "unknown_council" and "vera init" in error["hint"]


def test_removal_in_wrong_scope_names_remaining_protection(own_machine):
    create_council(own_machine.admin)
    run_protect(own_machine, "cursor", "--scope", "user")
    environment = {"HOME": str(own_machine.home), "PATH": os.environ["PATH"]}
    result = Cli(own_machine.admin.directory).run_text(
        "protect", "cursor", "--remove", cwd=own_machine.repository, env=environment
    )
    assert "Nothing to remove" in result.stdout
    assert "still protected in the user scope" in result.stderr
    assert "--scope user" in result.stderr


def test_rule_defaults_to_deploy(own_machine):
    rules = '[rules.audit]\nthreshold = "1/2"\n[rules.deploy]\nthreshold = "1/2"'
    create_council(own_machine.admin, rules=rules)
    run_protect(own_machine, "cursor")
    assert 'council_rule = "deploy"' in (own_machine.admin.directory / "policy.toml").read_text()


def test_several_rules_need_rule_option(own_machine):
    rules = '[rules.audit]\nthreshold = "1/2"\n[rules.release]\nthreshold = "1/2"'
    create_council(own_machine.admin, rules=rules)
    assert run_protect(own_machine, "cursor", code=2)["error"]["kind"] == "unknown_rule"
    run_protect(own_machine, "cursor", "--rule", "release")
    assert 'council_rule = "release"' in (own_machine.admin.directory / "policy.toml").read_text()


def test_root_writes_only_managed_file_as_root(monkeypatch):
    require_dependency(os.geteuid() == 0, "root access")
    user_id = 54321
    # Only the user who runs pytest can enter `tmp_path`.
    with TemporaryDirectory() as directory:
        root = Path(directory)
        root.chmod(0o755)
        user_directory = root / "user"
        user_directory.mkdir()
        os.chown(user_directory, user_id, user_id)
        # Python may be installed where that user cannot read it.
        monkeypatch.setattr(os, "access", lambda *arguments, **options: False)
        with pytest.raises(InputError, match="cannot read"), act_as_owner(user_directory):
            pass
        monkeypatch.setattr(os, "access", lambda *arguments, **options: True)
        with act_as_owner(user_directory):
            (user_directory / "key").touch()
            with pytest.raises(PermissionError):
                (root / "managed").touch()
            with use_original_privileges(is_enabled=True):
                (root / "managed").touch()
        assert (user_directory / "key").stat().st_uid == user_id
        assert (root / "managed").stat().st_uid == os.geteuid() == 0


def test_revoked_key_is_not_reused(own_machine):
    create_council(own_machine.admin)
    protection = own_machine.protect_client("cursor")
    own_machine.remove_protection("cursor")
    Cli(own_machine.admin.directory)("revoke", "--agent", protection.key, "--yes")
    assert run_protect(own_machine, "cursor", code=1)["error"]["kind"] == "revoked"
    shutil.rmtree(protection.directory)
    assert run_protect(own_machine, "cursor")["agentId"] != protection.key
