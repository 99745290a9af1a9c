"""Rewrites a git command to one spelling, so that a rule needs to name only that one."""

import re
from collections.abc import Callable

from vera.policy.shell.arguments import Invocation
from vera.policy.unknown import UNKNOWN

# No branch is named like this.
_PATH_OPERAND = re.compile(
    r"^\.|/$|\*|\.(?:py|[jt]sx?|go|rs|rb|java|[ch]|md|json|ya?ml|toml|lock)$"
)
_COMMAND_SETTINGS = (
    "core.pager",
    "core.editor",
    "core.fsmonitor",
    "core.sshcommand",
    "diff.external",
)
# git accepts any unambiguous prefix of a long option.
_ABBREVIATED_OPTIONS = (
    "--delete",
    "--force",
    "--force-with-lease",
    "--hard",
    "--mirror",
    "--prune",
)


def normalize_git(
    invocation: Invocation, current_branch: str, exists: Callable[[str], bool]
) -> None:
    options = invocation.command.options
    for option in list(options):
        for full_option in _ABBREVIATED_OPTIONS:
            if len(option) > 3 and option != full_option and full_option.startswith(option):
                for name in invocation.program.synonyms.get(full_option, [full_option]):
                    options.setdefault(name, [""])
    if invocation.name == "git push":
        _normalize_push(invocation, current_branch)
    elif invocation.name == "git checkout":
        _normalize_checkout(invocation, exists)


def _normalize_checkout(invocation: Invocation, exists: Callable[[str], bool]) -> None:
    """Give the command the option `--` exactly if it overwrites paths."""
    operands = invocation.operands
    if invocation.has_option("-b", "-B", "--orphan"):
        has_paths = False
    elif invocation.has_option("--"):
        has_paths = bool(invocation.inner_argv)
    else:
        has_paths = len(operands) > 1 or any(map(_PATH_OPERAND.search, operands))
        has_paths = has_paths or any(map(exists, operands))
    invocation.command.options.pop("--", None)
    if has_paths:
        invocation.command.options["--"] = [""]


def _normalize_push(invocation: Invocation, current_branch: str) -> None:
    """Make the operands `push`, the remote and the destination branches.

    `+ref` becomes the option `--force`, and `:ref` becomes `--delete`.
    """
    command = invocation.command
    remote, *refspecs = invocation.operands or ["origin"]
    if not refspecs:
        refspecs = [UNKNOWN if invocation.has_option("--all", "--mirror") else "HEAD"]
    implied_options = []
    branches = []
    for refspec in refspecs:
        if refspec.startswith("+"):
            implied_options += invocation.program.synonyms["--force"]
        if refspec.startswith((":", "+:")):
            implied_options += invocation.program.synonyms["--delete"]
        branch = refspec.removeprefix("+").rpartition(":")[2]
        branch = branch.removeprefix("refs/").removeprefix("heads/")
        if branch in ("HEAD", "@"):
            branch = current_branch
        branches.append(UNKNOWN if "*" in branch else branch)
    for option in implied_options:
        command.options[option] = [""]
    command.operands = ["push", remote, *branches]
    command.ambiguous_indexes.clear()


def list_configured_commands(invocation: Invocation) -> list[str]:
    """Return each alias, pager or editor that `git -c` or `git config` defines."""
    settings = [value.partition("=") for value in invocation.list_option_values("-c")]
    if invocation.name == "git config" and len(invocation.operands) > 1:
        settings.append((invocation.operands[-2], "", invocation.operands[-1]))
    scripts = []
    for key, _, value in settings:
        if key.lower().startswith("alias."):
            scripts.append(value[1:] if value.startswith("!") else f"git {value}")
        elif key.lower() in _COMMAND_SETTINGS:
            scripts.append(value)
    return scripts
