"""What protecting a client writes to its files, and what removal restores."""

import json
import tomllib
from dataclasses import replace
from itertools import count

import pytest

from support.paths import REPOSITORY_DIRECTORY
from vera.errors import InputError
from vera.system import files
from vera_tools.hooks.command import Client
from vera_tools.hooks.settings import read_hook_settings
from vera_tools.protect.clients.registry import detect_clients, get_client_settings
from vera_tools.protect.git import Project
from vera_tools.protect.model import Host, Scope
from vera_tools.protect.policy_file import read_policy_file
from vera_tools.protect.protected_paths import list_protected_paths
from vera_tools.protect.service import list_protections

CLAUDE_SETTINGS = "repository/.claude/settings.local.json"
OTHER_GROUP = {"matcher": "Bash", "hooks": [{"type": "command", "command": "./lint"}]}


def read_json(path):
    return json.loads(path.read_text())


def edit_json(path, edit):
    document = read_json(path)
    edit(document)
    path.write_text(json.dumps(document))


@pytest.mark.parametrize("client", Client)
@pytest.mark.parametrize(
    "scope",
    [
        Scope.PROJECT,
        *(pytest.param(s, marks=pytest.mark.slow) for s in (Scope.USER, Scope.MANAGED)),
    ],
)
def test_protection_is_idempotent_and_reversible(machine, client, scope):
    original = machine.take_snapshot()
    protection = machine.protect_client(client, scope=scope)
    assert protection.hook_command in protection.files[0].read_text()
    assert list_protections(machine.admin.directory) == [protection]
    assert machine.run_git("status", "--porcelain") == ""
    protected = machine.take_snapshot()
    assert machine.protect_client(client, scope=scope) == protection
    assert machine.take_snapshot() == protected

    machine.remove_protection(client, scope=scope)
    assert machine.take_snapshot() == original
    assert list_protections(machine.admin.directory) == []
    assert read_hook_settings(protection.directory) is None


@pytest.mark.parametrize(
    "text",
    [
        "",
        "{}",
        '{\n  "hooks": {\n    "BeforeTool": []\n  }\n}',
        '\ufeff{\r\n\t// mine\r\n\t"mcpServers": {"vera": {"command": "old"}},\r\n}\r\n',
    ],
)
def test_removal_restores_exact_bytes(machine, text):
    path = machine.write_file("repository/.gemini/settings.json", text)
    machine.protect_client("gemini")
    machine.protect_client("gemini", wait_seconds=7)
    machine.remove_protection("gemini")
    assert path.read_bytes() == text.encode()


def test_removal_keeps_earlier_and_later_settings(machine):
    original = {"model": "opus", "hooks": {"PreToolUse": [OTHER_GROUP]}}
    path = machine.write_file(CLAUDE_SETTINGS, json.dumps(original))
    machine.protect_client("claude-code")
    assert read_json(path)["hooks"]["PreToolUse"][0] == OTHER_GROUP
    later_handlers = OTHER_GROUP["hooks"]
    edit_json(path, lambda document: document["hooks"]["Stop"][0]["hooks"].extend(later_handlers))
    edit_json(path, lambda document: document.update(theme="dark"))
    machine.remove_protection("claude-code")
    hooks = {"PreToolUse": [OTHER_GROUP], "Stop": [{"hooks": later_handlers}]}
    assert read_json(path) == {"model": "opus", "hooks": hooks, "theme": "dark"}


def test_version_field_stays_while_other_hooks_need_it(machine):
    path = machine.protect_client("cursor").files[0]
    edit_json(path, lambda document: document["hooks"].update(stop=[{"command": "./done"}]))
    machine.remove_protection("cursor")
    assert read_json(path) == {"version": 1, "hooks": {"stop": [{"command": "./done"}]}}


def test_new_wait_replaces_hook_and_is_kept(machine):
    machine.protect_client("claude-code")
    machine.protect_client("claude-code", wait_seconds=900)
    protection = machine.protect_client("claude-code")
    [group] = read_json(machine.root / CLAUDE_SETTINGS)["hooks"]["PreToolUse"]
    assert group["hooks"][0]["timeout"] > 900
    assert group["hooks"][0]["onFailure"] == "block"
    assert read_hook_settings(protection.directory).wait_seconds == 900


def test_symlink_and_mode_are_kept(machine):
    target = machine.write_file("dotfiles/settings.json", '{"theme": "dark"}\n')
    target.chmod(0o640)
    link = machine.home / ".gemini" / "settings.json"
    link.parent.mkdir()
    link.symlink_to(target)
    machine.protect_client("gemini", scope=Scope.USER)
    assert link.is_symlink()
    assert "hooks" in read_json(target)
    assert target.stat().st_mode & 0o777 == 0o640


def test_managed_file_is_readable_by_all_users(machine):
    path = machine.protect_client("copilot", scope=Scope.MANAGED).files[0]
    assert path == machine.root / "system/etc/github-copilot/policy.d/vera.json"
    assert (path.stat().st_mode & 0o777, path.parent.stat().st_mode & 0o777) == (0o644, 0o755)


@pytest.mark.parametrize(
    ("client", "relative_path", "text"),
    [
        ("claude-code", "repository/.mcp.json", '{"mcpServers": '),
        ("claude-code", CLAUDE_SETTINGS, '{"hooks": {"PreToolUse": "./lint"}}'),
        ("codex", "home/.codex/config.toml", "model = "),
        ("opencode", "repository/.opencode/plugins/vera.js", "export default {}"),
    ],
)
def test_unusable_file_changes_nothing(machine, client, relative_path, text):
    path = machine.write_file(relative_path, text)
    original = machine.take_snapshot()
    with pytest.raises(InputError) as error_info:
        machine.protect_client(client, name="refused")
    assert str(path) in error_info.value.message
    assert machine.take_snapshot() == original
    assert not (machine.admin.directory / "agents" / "refused").exists()


@pytest.mark.slow
@pytest.mark.parametrize("is_removal_interrupted", [False, True])
@pytest.mark.parametrize("is_resumed", [False, True])
def test_interruption_at_each_write_is_recoverable(machine, is_removal_interrupted, is_resumed):
    machine.write_file("home/.codex/config.toml", '# mine\nmodel = "x"\n')
    machine.write_file("repository/.codex/config.toml", '[mcp_servers.vera]\ncommand = "old"\n')
    original = machine.take_snapshot()
    machine.protect_client("codex")
    protected = machine.take_snapshot()
    sync_directory = files.sync_directory

    for allowed_write_count in count():
        write_numbers = count()

        def interrupt_after_write(directory, numbers=write_numbers, limit=allowed_write_count):
            sync_directory(directory)
            if next(numbers) == limit:
                raise KeyboardInterrupt

        (machine.protect_client if is_removal_interrupted else machine.remove_protection)("codex")
        operation = machine.remove_protection if is_removal_interrupted else machine.protect_client
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(files, "sync_directory", interrupt_after_write)
            try:
                operation("codex")
                break
            except KeyboardInterrupt:
                pass
        if is_resumed:
            protection = machine.protect_client("codex")
            assert machine.list_problem_kinds(protection) == ["directory_untrusted"]
            assert machine.take_snapshot().keys() == protected.keys()
        machine.remove_protection("codex")
        assert machine.take_snapshot() == original
    assert allowed_write_count >= 4


def test_tracked_file_stays_out_of_commits_until_removal(machine):
    path = machine.write_file("repository/.mcp.json", '{"mcpServers": {}}\n')
    machine.run_git("add", ".")
    machine.run_git("commit", "-m", "Add servers")
    machine.protect_client("claude-code")
    assert "vera" in read_json(path)["mcpServers"]
    assert machine.run_git("status", "--porcelain") == ""
    machine.remove_protection("claude-code")
    assert machine.run_git("ls-files", "-t", "--modified", "--cached") == "H .mcp.json\n"


def test_removal_keeps_index_of_later_codex_hook(machine):
    path = machine.protect_client("codex").files[0]
    edit_json(path, lambda document: document["hooks"]["PreToolUse"].append(OTHER_GROUP))
    machine.remove_protection("codex")
    assert read_json(path) == {"hooks": {"PreToolUse": [{"hooks": []}, OTHER_GROUP]}}


def test_protected_paths_cover_every_scope(machine):
    worktree = machine.add_worktree("feature")
    protection = machine.protect_client("claude-code")
    assert set(read_hook_settings(protection.directory).protected_paths) >= {
        machine.root / CLAUDE_SETTINGS,
        machine.repository / ".claude/settings.json",
        worktree / ".claude/settings.json",
        machine.home / ".claude/settings.json",
        machine.root / "system/etc/claude-code",
        machine.admin.directory / "policy.toml",
        REPOSITORY_DIRECTORY / "tools" / "vera_tools",
    }


def test_own_source_is_not_protected(machine):
    protection = machine.protect_client("cursor")
    project = Project(REPOSITORY_DIRECTORY, REPOSITORY_DIRECTORY)
    settings = get_client_settings(Client.CURSOR, machine.host)
    paths = list_protected_paths(settings, replace(protection, project=project))
    assert REPOSITORY_DIRECTORY / "tools" / "vera_tools" not in paths


@pytest.mark.slow
def test_each_worktree_gets_own_key(machine):
    worktree = machine.add_worktree("feature")
    first = machine.protect_client("gemini", name="gemini")
    second = machine.protect_client("gemini", name="gemini", cwd=worktree)
    assert (first.name, second.name) == ("gemini", "gemini-feature")
    assert first.key != second.key
    server = read_json(worktree / ".gemini/settings.json")["mcpServers"]["vera"]
    assert server["args"][-1] == str(second.directory)
    assert machine.protect_client("gemini", name="gemini", cwd=worktree) == second
    machine.remove_protection("gemini", name="gemini", cwd=worktree)
    assert list_protections(machine.admin.directory) == [first]
    assert machine.run_git("status", "--porcelain") == ""


@pytest.mark.slow
def test_shared_hook_passes_to_remaining_worktree(machine):
    worktree = machine.add_worktree("feature")
    original = machine.take_snapshot()
    first = machine.protect_client("codex")
    second = machine.protect_client("codex", cwd=worktree)
    assert second.hook_command == first.hook_command
    config = tomllib.loads((worktree / ".codex/config.toml").read_text())
    assert config["mcp_servers"]["vera"]["args"][-1] == str(second.directory)

    machine.remove_protection("codex")
    [remaining] = list_protections(machine.admin.directory)
    [group] = read_json(machine.repository / ".codex/hooks.json")["hooks"]["PreToolUse"]
    assert str(second.directory) in group["hooks"][0]["command"]
    assert "hook_untrusted" not in machine.list_problem_kinds(remaining)
    machine.remove_protection("codex", cwd=worktree)
    assert machine.take_snapshot() == original


@pytest.mark.slow
def test_user_hook_replaces_project_hook_until_removed(machine):
    machine.protect_client("claude-code")
    project_settings = read_json(machine.root / CLAUDE_SETTINGS)
    machine.protect_client("claude-code", scope=Scope.USER)
    assert "hooks" not in read_json(machine.root / CLAUDE_SETTINGS)
    machine.remove_protection("claude-code", scope=Scope.USER)
    assert read_json(machine.root / CLAUDE_SETTINGS) == project_settings


def test_shared_hook_with_two_policies_is_refused(machine):
    policy_text = machine.protect_client("cursor").policy_path.read_text()
    other_policy = machine.write_file("other.toml", policy_text)
    with pytest.raises(InputError, match="different policies"):
        machine.protect_client("cursor", scope=Scope.USER, policy_path=other_policy)


@pytest.mark.slow
def test_deleted_worktree_is_removed_by_name(machine):
    worktree = machine.add_worktree("feature")
    protection = machine.protect_client("codex", cwd=worktree)
    machine.run_git("worktree", "remove", worktree)
    assert machine.list_problem_kinds(protection) == ["workspace_missing"]
    machine.remove_protection("codex", name=protection.name)
    assert not worktree.exists()
    assert list(machine.home.iterdir()) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("client", "options", "expected_message"),
    [
        ("cursor", {"name": "second"}, "already protected"),
        ("codex", {"name": "cursor"}, "is used by cursor"),
        ("codex", {"name": "../a"}, "cannot be a name"),
        ("codex", {"rule": "other"}, "names another rule"),
        ("codex", {"wait_seconds": 1e9}, "the wait must be"),
    ],
)
def test_conflicting_options_are_refused(machine, client, options, expected_message):
    machine.protect_client("cursor")
    with pytest.raises(InputError, match=expected_message):
        machine.protect_client(client, **options)


def test_home_directory_is_not_a_project(machine):
    with pytest.raises(InputError, match="home directory"):
        machine.protect_client("gemini", cwd=machine.home)


def test_commented_examples_of_new_policy_are_valid(machine):
    path = machine.protect_client("cursor").policy_path
    header, separator, examples = path.read_text().partition("# [[")
    path.write_text(header + (separator + examples).replace("# ", ""))
    rules = read_policy_file(path).policy.rules
    assert "release-script" in {rule.decision.policy_rule for rule in rules}


def test_clients_are_detected_by_program_or_directory(tmp_path):
    (tmp_path / ".cursor").mkdir()
    (tmp_path / "codex").touch(0o755)
    host = Host({"HOME": str(tmp_path), "PATH": str(tmp_path)})
    assert detect_clients(host) == [Client.CODEX, Client.CURSOR]
