"""Paths on a real file system: links, patterns, node directories and branches."""

import subprocess

import pytest

from support.policies import decide_line, decide_tool, load_policy
from vera import Node
from vera.gate.call_context import build_call_context
from vera.policy.model import ToolCall
from vera.policy.operations import list_named_paths


@pytest.fixture
def workspace(tmp_path):
    directory = tmp_path / "home" / "project"
    (directory / "src").mkdir(parents=True)
    return directory


def get_rule(line, workspace, policy=None, **settings):
    """Return the name of the rule that stops `line`, or None."""
    variables = {"HOME": str(workspace.parent)}
    context = build_call_context(str(workspace), variables=variables, **settings)
    decision = decide_line(line, policy, context)
    return None if decision.name == "allow" else decision.policy_rule


def test_link_is_followed_except_when_it_is_deleted(workspace):
    (workspace / "link").symlink_to(workspace.parent / "documents")
    assert get_rule("echo > link/a", workspace) == "files.outside"
    assert get_rule("rm -rf link/", workspace) == "files.outside"
    assert get_rule("rm link", workspace) is None


def test_link_cycle_gets_decision(workspace):
    (workspace / "cycle").symlink_to("cycle")
    assert get_rule("echo > cycle/a", workspace) is None


def test_link_does_not_hide_credentials(workspace):
    (workspace / "notes").symlink_to(workspace.parent / ".ssh" / "deploy")
    assert get_rule("cat notes", workspace) == "credentials.files"


def test_node_directory_is_protected_anywhere(workspace):
    Node(workspace / "src" / "agent").close()
    (workspace / "link").symlink_to("src/agent")
    for line in ("cat src/agent/identity.json", "cat src/*/id*", "cp -r link x", "cd link && ls"):
        assert get_rule(line, workspace) == "vera.protected-files", line
    context = build_call_context(str(workspace))
    decision = decide_tool(load_policy(), "mcp__fs__read_file", context, path="link/identity.json")
    assert decision.name == "deny"


def test_projects_own_identity_file_is_not_protected(workspace):
    (workspace / "src" / "identity.json").write_text("{}")
    assert get_rule("cat src/identity.json", workspace) is None


def test_workspace_in_node_directory_protects_only_reserved_names(workspace):
    Node(workspace).close()
    assert get_rule("cat identity.json", workspace) == "vera.protected-files"
    assert get_rule("cat README.md src/a", workspace) is None


def test_directory_with_protected_file_cannot_be_removed(workspace):
    policy_path = workspace / "config" / "policy.toml"
    lines = ["rm -r config", "mv config old", "find . -name '*.toml' -delete"]
    assert {get_rule(line, workspace, protected_paths=[policy_path]) for line in lines} == {None}
    policy_path.parent.mkdir()
    policy_path.touch()
    rules = [get_rule(line, workspace, protected_paths=[policy_path]) for line in lines]
    assert rules == ["vera.protected-files", "vera.protected-files", "files.outside"]
    assert get_rule("cp a config/", workspace, protected_paths=[policy_path]) is None


def test_home_as_workspace_excludes_dotfiles_and_deletions(workspace):
    context = build_call_context(str(workspace), variables={"HOME": str(workspace)})
    assert decide_line("echo >> .bashrc", context=context).policy_rule == "files.outside"
    assert decide_line("rm -rf src", context=context).policy_rule == "files.outside"
    assert decide_line("echo >> notes.txt", context=context).name == "allow"


def test_push_without_refspec_uses_current_branch(workspace):
    rule = 'name = "main"\ncommand = ["git", "push"]\noperands = "main"\ndecision = "deny"'
    policy = load_policy(f"[[policy.rules]]\n{rule}")
    subprocess.run(["git", "init", "--quiet", "--initial-branch=feature", workspace], check=True)
    assert get_rule("cd src && git push", workspace, policy) is None
    assert get_rule("git checkout main && git push", workspace, policy) == "main"
    (workspace / ".git" / "HEAD").write_text("ref: refs/heads/main\n")
    assert get_rule("git push origin $(git branch --show-current)", workspace, policy) == "main"


def test_named_paths_follow_directory_changes(workspace):
    line = "cd src && ./deploy.sh --values=prod.yaml < input && sudo bash run.sh"
    call = ToolCall("shell", {"command": line}, build_call_context(str(workspace)))
    expected = {f"{workspace}/src/{name}" for name in ("deploy.sh", "prod.yaml", "input", "run.sh")}
    assert expected <= set(list_named_paths(call))


def test_named_paths_include_program_from_path(workspace):
    (workspace / "src" / "stub").touch()
    context = build_call_context(str(workspace), variables={"PATH": f"/missing:{workspace}/src"})
    assert list_named_paths(ToolCall("shell", {"command": "stub"}, context)) == [
        f"{workspace}/src/stub"
    ]
