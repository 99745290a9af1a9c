"""Each reason for which a client would skip the hook is reported, and only then."""

import json

import pytest

from vera_tools.protect.model import Scope

pytestmark = pytest.mark.slow

DISABLE_ALL = '{"disableAllHooks": true}'


def trust_repository(machine):
    trusted_directories = {str(machine.repository): "TRUST_FOLDER"}
    machine.write_file("home/.gemini/trustedFolders.json", json.dumps(trusted_directories))
    project = f'[projects."{machine.repository}"]\ntrust_level = "trusted"\n'
    machine.write_file("home/.codex/config.toml", project)


def replace_text(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new, 1))


@pytest.mark.parametrize(
    ("client", "relative_path", "text", "expected_kind"),
    [
        ("claude-code", "home/.claude/settings.json", DISABLE_ALL, "hooks_disabled"),
        (
            "claude-code",
            "system/etc/claude-code/managed-settings.d/10.json",
            '{"allowManagedHooksOnly": true}',
            "hooks_disabled",
        ),
        ("codex", "system/etc/codex/config.toml", "features.hooks = false", "hooks_disabled"),
        (
            "gemini",
            "home/.gemini/settings.json",
            '{"hooksConfig": {"enabled": false}}',
            "hooks_disabled",
        ),
        ("gemini", "home/.gemini/trustedFolders.json", "{}", "directory_untrusted"),
        ("copilot", "repository/.github/copilot/settings.json", DISABLE_ALL, "hooks_disabled"),
        ("cursor", "repository/.cursor/hooks.json", '{"version": 1}', "entry_missing"),
        ("cursor", "repository/.cursor/hooks.json", "{", "settings_invalid"),
    ],
)
def test_disabling_setting_is_reported(machine, client, relative_path, text, expected_kind):
    trust_repository(machine)
    protection = machine.protect_client(client)
    assert machine.list_problem_kinds(protection) == []
    machine.write_file(relative_path, text)
    assert machine.list_problem_kinds(protection) == [expected_kind]


def test_non_json_number_is_reported(machine):
    machine.write_file("repository/.claude/settings.local.json", '{"cleanupPeriodDays": NaN}')
    assert machine.list_problem_kinds(machine.protect_client("claude-code")) == ["settings_invalid"]


def test_managed_hook_ignores_user_setting(machine):
    machine.write_file("home/.claude/settings.json", DISABLE_ALL)
    protection = machine.protect_client("claude-code", scope=Scope.MANAGED)
    assert machine.list_problem_kinds(protection) == []


def test_altered_hook_is_reported_until_protected_again(machine):
    protection = machine.protect_client("claude-code")
    path = protection.files[0]
    protected_text = path.read_text()
    replace_text(path, '"block"', '"ignore"')
    assert machine.list_problem_kinds(protection) == ["entry_altered"]
    machine.protect_client("claude-code")
    assert path.read_text() == protected_text


def test_renumbered_codex_hook_is_reported_until_protected_again(machine):
    trust_repository(machine)
    protection = machine.protect_client("codex")
    replace_text(protection.files[0], '"PreToolUse": [', '"PreToolUse": [{"hooks": []},')
    assert machine.list_problem_kinds(protection) == ["hook_untrusted"]
    assert machine.list_problem_kinds(machine.protect_client("codex")) == []


@pytest.mark.parametrize(
    ("client", "expected_kinds"), [("claude-code", ["settings_invalid"]), ("gemini", [])]
)
def test_comment_is_reported_if_client_rejects_it(machine, client, expected_kinds):
    trust_repository(machine)
    protection = machine.protect_client(client)
    replace_text(protection.files[0], "{", "{ // mine")
    assert machine.list_problem_kinds(protection) == expected_kinds


@pytest.mark.parametrize(
    ("client", "expected_kinds"), [("claude-code", []), ("codex", ["worktree_unprotected"])]
)
def test_new_worktree_is_reported_if_it_runs_no_hook(machine, client, expected_kinds):
    trust_repository(machine)
    protection = machine.protect_client(client)
    machine.add_worktree("feature")
    assert machine.list_problem_kinds(protection) == expected_kinds


def test_invalid_policy_is_reported(machine):
    protection = machine.protect_client("cursor")
    replace_text(protection.policy_path, '"enforce"', '"enforced"')
    assert machine.list_problem_kinds(protection) == ["policy_invalid"]
