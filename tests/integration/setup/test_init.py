"""`vera init`, with a real relay and real hooks."""

import json
import re
import shutil
from pathlib import Path

import pytest

from support.cli import InProcessCli
from support.councils import build_charter_toml
from support.polling import wait_until
from support.terminal import Terminal
from support.workstation import PASSPHRASE
from vera import Node
from vera.directory.trust_files import TrustFiles
from vera.trust.recovery_code import RecoveryCode
from vera.wire.keys import encode_base64url
from vera_tools.local_relay import LocalRelay
from vera_tools.protect.update import SettingsUpdate
from vera_tools.setup import initialization
from vera_tools.setup.approval_trial import TEST_COMMAND
from vera_tools.setup.service import control


def list_agent_names(result):
    return [agent["name"] for agent in result["agents"]]


def test_init_sets_up_each_installed_client_once(workstation):
    workstation.install_client("claude")
    workstation.install_client("opencode")
    result = workstation.vera("init", "--port", 0)
    assert list_agent_names(result) == ["claude-code", "opencode"]
    assert result["problems"] == [] and result.pop("recovery_code")
    assert workstation.vera("service", "status")["url"] == result["url"]
    council = workstation.vera("council", "show")
    assert council["council"] == result["council"] and council["proposers"] == ["*"]
    assert [member["domain"] for member in council["members"]] == ["human"]
    assert list(council["rules"]) == ["deploy"]
    assert workstation.run_git("status", "--porcelain") == b""

    snapshot = workstation.take_snapshot()
    assert workstation.vera("init") == result
    assert workstation.take_snapshot() == snapshot


@pytest.mark.slow
def test_init_gives_shared_names(workstation, monkeypatch, node):
    monkeypatch.setenv("LOGNAME", "alice")
    workstation.install_client("claude")
    workstation.vera("init", "--port", 0)
    member = node("member")
    member.join(workstation.vera("invite", "--name", "bob")["link"])
    assert {peer.name for peer in member.peers()} == {"alice", "bob", "claude-code", "relay"}


class TestRefusalCreatesNothing:
    @pytest.fixture(autouse=True)
    def check_no_change(self, workstation):
        snapshot = workstation.take_snapshot()
        yield
        assert workstation.take_snapshot() == snapshot
        assert not workstation.directory.exists()

    def test_without_passphrase(self, workstation):
        workstation.require_passphrase()
        error = workstation.run_init("--yes", code=1)["error"]
        assert error["kind"] == "key_unlocked" and "VERA_ALLOW_UNLOCKED" not in error["hint"]

    def test_short_passphrase(self, workstation):
        workstation.passphrase_file.write_text("short\n")
        result = workstation.run_init("--passphrase-file", workstation.passphrase_file, code=2)
        assert "8 characters" in result["error"]["message"]

    def test_busy_port(self, workstation, busy_port):
        error = workstation.vera("init", "--port", busy_port, code=2)["error"]
        assert error["kind"] == "cannot_listen"

    def test_unknown_client(self, workstation):
        assert "vim" in workstation.run_init("--client", "vim", code=2)["error"]["message"]

    def test_outside_repository(self, workstation):
        workstation.enter_directory(workstation.home / "notes")
        assert workstation.run_init(code=2)["error"]["kind"] == "not_a_project"

    @pytest.mark.parametrize("relative_path", [".", ".."])
    def test_directory_that_contains_home(self, workstation, relative_path):
        workstation.enter_directory(workstation.home / relative_path)
        assert workstation.run_init("--yes", code=2)["error"]["kind"] == "not_a_project"


@pytest.mark.slow
class TestOwnRelay:
    def test_locked_key_is_needed_only_for_new_agents(self, workstation):
        workstation.require_passphrase()
        passphrase_option = ["--passphrase-file", workstation.passphrase_file]
        first = workstation.run_init("--yes", *passphrase_option)
        assert (
            first.pop("recovery_code")
            and first["locked"]
            and workstation.vera("proposals", "--all") == []
        )
        assert workstation.run_init() == first

        workstation.enter_repository("blog")
        assert workstation.run_init(code=1)["error"]["kind"] == "key_locked"
        second = workstation.run_init(*passphrase_option)
        assert list_agent_names(second) == ["claude-code-blog"]
        assert (second["url"], second["council"]) == (first["url"], first["council"])

    def test_new_council_has_a_recovery_key_whose_code_is_not_stored(self, workstation):
        code = RecoveryCode.from_text(workstation.run_init("--yes")["recovery_code"])
        council = workstation.vera("council", "show")
        assert council["members"][0]["recovery"] == code.derive_signer().key
        assert council["critical_keys"] == council["warnings"] == []
        secrets = (code.format_text().encode(), code.secret, encode_base64url(code.secret).encode())
        for path in filter(Path.is_file, workstation.directory.rglob("*")):
            assert not any(secret in path.read_bytes() for secret in secrets), path

    def test_code_is_printed_although_a_later_step_fails(self, workstation):
        process = workstation.vera.run_text("init", "--port", 0, "--rule", "x", "--json", code=2)
        code = RecoveryCode.from_text(process.stderr)
        assert "recovery_code" not in workstation.run_init()
        assert (
            workstation.vera("council", "show")["members"][0]["recovery"]
            == code.derive_signer().key
        )

    def test_replaced_agent_key_is_reported(self, workstation):
        [agent] = workstation.run_init()["agents"]
        shutil.rmtree(agent["dir"])
        assert "has a new key" in workstation.vera.run_text("init").stdout
        assert "unchanged" in workstation.vera.run_text("init").stdout

    def test_worktree_gets_its_own_agent(self, workstation):
        [first_agent] = workstation.run_init()["agents"]
        workstation.run_git("commit", "--allow-empty", "-m", "start")
        workstation.run_git("worktree", "add", workstation.home / "feature")
        workstation.enter_directory(workstation.home / "feature" / "src")
        [second_agent] = workstation.run_init()["agents"]
        assert second_agent["agentId"] != first_agent["agentId"]
        assert second_agent["workspace"] == str(workstation.home / "feature")

    def test_missing_client_is_reported_and_can_be_added(self, workstation):
        workstation.enter_directory(workstation.home / "notes")
        process = workstation.vera.run_text("init", "--port", 0, "--yes")
        assert "nothing is protected yet" in process.stderr
        assert list_agent_names(workstation.run_init("--yes")) == ["claude-code"]
        assert list_agent_names(workstation.vera("init")) == ["claude-code"]

    def test_invalid_settings_fail_only_their_client(self, workstation):
        settings_path = workstation.repository / ".claude" / "settings.local.json"
        settings_path.parent.mkdir()
        settings_path.write_text("{")
        result = workstation.run_init("--client", "opencode", code=2)
        assert list_agent_names(result) == ["opencode"]
        assert "claude-code is not protected" in result["error"]["message"]
        assert settings_path.read_text() == "{"

    def test_client_that_would_skip_the_hook_is_reported(self, workstation):
        process = workstation.vera.run_text("init", "--client", "codex", "--port", 0)
        assert "Codex does not trust" in process.stderr

    def test_port_change_reaches_the_agents(self, workstation):
        [agent] = workstation.run_init()["agents"]
        url = workstation.vera("service", "start", "--port", control.select_port(0))["url"]
        assert [relay["url"] for relay in InProcessCli(agent["dir"])("sync")["relays"]] == [url]

    def test_relay_that_runs_without_the_service_is_used(self, workstation):
        with LocalRelay(workstation.directory) as relay:
            assert workstation.run_init()["url"] == relay.url
            assert workstation.vera("service", "status")["pid"] is None
        assert workstation.run_init()["url"] == relay.url
        assert workstation.vera("service", "status")["running"]

    @pytest.mark.parametrize(
        ("owner", "function_name"),
        [
            (initialization, "start_service"),
            (initialization, "create_council"),
            (TrustFiles, "add_trust_anchor"),  # The charter is published, and not yet trusted.
            (initialization, "ensure_policy_file"),
            (Node, "join"),  # The agent has a key and an invite.
            (SettingsUpdate, "write_files"),
        ],
    )
    def test_repetition_completes_after_crash(self, workstation, owner, function_name):
        def raise_crash(*arguments, **options):
            raise RuntimeError("crash")

        with pytest.MonkeyPatch.context() as patch, pytest.raises(RuntimeError, match="crash"):
            patch.setattr(owner, function_name, raise_crash)
            workstation.run_init()
        result = workstation.run_init()
        assert list_agent_names(result) == ["claude-code"] and result["problems"] == []
        assert len(workstation.vera("council", "show")["councils"]) == 1

    def test_existing_unlocked_key_is_locked(self, workstation):
        workstation.require_passphrase()
        key = workstation.vera.key
        assert workstation.run_init(code=1)["error"]["kind"] == "key_unlocked"
        result = workstation.run_init("--passphrase-file", workstation.passphrase_file)
        assert result["locked"] and result["agentId"] == key


@pytest.mark.slow
class TestTerminal:
    @pytest.mark.parametrize(
        ("answer", "outcome"), [("y", "let the call pass"), ("n", "blocked the call")]
    )
    def test_hook_follows_the_vote(self, workstation, answer, outcome):
        workstation.require_passphrase()
        workstation.install_client("claude")
        with Terminal("init", "--port", 0) as terminal:
            for prefix, passphrase in (("", "short"), ("8 characters.*", PASSPHRASE)):
                for prompt in ("New passphrase", "Repeat"):
                    terminal.expect_output(f"(?s){prefix}{prompt}")
                    terminal.type_line(passphrase)
            terminal.expect_output(f"(?s)UNTRUSTED.*{TEST_COMMAND}.*Approve it")
            terminal.type_line(answer)
            terminal.expect_output(f"(?s){outcome}.*vera console")
        [proposal] = workstation.vera("proposals")
        assert (proposal["executed_at"] is not None) == (answer == "y")

        with Terminal("init") as terminal:
            terminal.expect_output("(?s)claude-code: unchanged.*vera console")
        assert len(workstation.vera("proposals")) == 1

    def test_yes_neither_prompts_nor_votes(self, workstation):
        with Terminal("init", "--client", "opencode", "--port", 0, "--yes") as terminal:
            terminal.expect_output("vera console")
        assert workstation.vera("proposals", "--all") == []

    def test_declining_a_non_repository_creates_nothing(self, workstation):
        workstation.enter_directory(workstation.home / "notes")
        with Terminal("init", "--port", 0) as terminal:
            terminal.expect_output("not in a git repository")
            terminal.type_line("n")
            wait_until(lambda: terminal.process.poll() == 1)
        assert not workstation.directory.exists()


@pytest.mark.slow
class TestTeamRelay:
    @pytest.fixture
    def member(self, team, workstation):
        workstation.vera("join", "--url", team.root.members.invite().link.text())
        return workstation.vera

    @pytest.fixture
    def council_id(self, team, member):
        seats = {"root": (team.root.key, "operations")}
        rules = "[rules.deploy]\napprovals = 1\n[rules.release]\napprovals = 1"
        charter_toml = build_charter_toml(seats, rules, 'proposers = ["*"]')
        council_id = team.root.councils.create(charter_toml).council
        member("council", "trust", council_id)
        return council_id

    def test_admin_uses_the_teams_relay_and_council(self, team, member, council_id, workstation):
        InProcessCli(team.root.directory)("grant", f"--agent={member.key}", "--level", "admin")
        workstation.require_passphrase()
        result = member("init", "--client", "opencode")
        assert (result["url"], result["council"]) == (team.relay.url, council_id)
        assert result["problems"] == [] and not result["locked"]
        assert not (workstation.directory / "relay").exists()
        assert "not needed" in json.dumps(member("doctor"))

    def test_poster_gets_hint_to_admit_its_agent(self, team, member, council_id, workstation):
        agent_directory = workstation.directory / "agents" / "opencode"
        hint = member("init", "--client", "opencode", code=1)["error"]["hint"]
        assert f"vera join --dir {agent_directory} --url LINK" in hint
        InProcessCli(agent_directory)("join", "--url", team.root.members.invite().link.text())
        assert member("init", "--client", "opencode")["problems"] == []

    def test_member_without_seat_is_told_how_to_get_one(self, team, member, council_id):
        root = InProcessCli(team.root.directory)
        root("grant", f"--agent={member.key}", "--level", "admin")
        stdout = member.run_text("init", "--client", "opencode").stdout
        assert "vote ID yes" not in stdout
        root(*re.search(r"ask a member to run `vera (.+)`", stdout)[1].split(), "--name", "second")
        assert "vote ID yes" in member.run_text("init", "--client", "opencode").stdout

    def test_trial_is_skipped_if_the_agent_cannot_propose(self, team, member, workstation):
        InProcessCli(team.root.directory)("grant", f"--agent={member.key}", "--level", "admin")
        seats = {"member": (member.key, "operations")}
        charter_toml = build_charter_toml(seats, "[rules.deploy]\napprovals = 1", "")
        member("council", "create", "--file", "-", input=charter_toml.encode())
        with Terminal("init", "--client", "opencode") as terminal:
            terminal.expect_output("(?s)does not let it propose.*Create a recovery code")
            terminal.type_line("n")
            terminal.expect_output("When a call waits|A test:")
            assert "A test:" not in terminal.output

    def test_member_gets_no_council_of_its_own(self, member):
        assert member("init", code=1)["error"]["kind"] == "no_council"

    def test_port_is_refused(self, member):
        assert "has joined" in member("init", "--port", 0, code=2)["error"]["message"]

    def test_unreachable_relay_is_not_replaced(self, team, member, workstation):
        team.relay.stop()
        member("init", code=3)
        assert not (workstation.directory / "relay").exists()
