"""The policy file that an admin's protected agents share."""

import json
from dataclasses import dataclass
from pathlib import Path

from vera import Node
from vera.errors import InputError
from vera.policy.config import GateConfig
from vera.policy.policy_toml import DEFAULT_COUNCIL_RULE
from vera.system import files
from vera.text.escaping import quote_untrusted
from vera_tools.gate.rule_selection import select_rule
from vera_tools.protect.documents import SettingsDocument

POLICY_FILE_NAME = "policy.toml"

_TEMPLATE = """\
# Which of an agent's calls are allowed, need the council's approval, or are denied.
# A change applies to the next call. Try one with `vera policy check --config FILE --command TEXT`.
council = "{council}"

[policy]
council_rule = {rule}
packs = ["default"]
unmatched = "allow"
mode = "enforce"  # "observe" records each decision for `vera policy report`, and stops nothing

# [[policy.rules]]
# name = "production-cluster"
# command = ["kubectl", ["apply", "delete"]]
# options = {{ "--context" = "prod*" }}
# decision = "deny"
# examples = ["kubectl --context prod-eu delete ns web"]

# [[policy.rules]]
# name = "release-script"
# command = ["make", "release"]
# decision = "require_approval"

# [[policy.rules]]
# name = "merge-pull-requests"
# tool = "mcp__github__merge_*"
# decision = "require_approval"
"""


@dataclass(frozen=True)
class PolicyFile:
    path: Path
    config: GateConfig
    new_text: str | None  # the text to write, if the file does not exist yet

    def write_if_new(self) -> None:
        if self.new_text is not None:
            files.replace_file(self.path, self.new_text.encode())


def ensure_policy_file(admin: Node, council: str | None = None, rule: str | None = None) -> Path:
    """Create `policy.toml` in the directory of `admin` unless it exists, and return its path.

    `council` and `rule` default to the only trusted council, and its rule `deploy` or only rule.
    """
    policy = prepare_policy_file(admin, None, council, rule)
    policy.write_if_new()
    return policy.path


def prepare_policy_file(
    admin: Node, path: Path | None, council: str | None, rule: str | None
) -> PolicyFile:
    """Load the policy at `path`. The default path may be missing, and gets the default policy."""
    default_path = admin.directory / POLICY_FILE_NAME
    path = path.absolute() if path else default_path
    if path == default_path and not path.exists():
        if not admin.councils.list_trusted_ids():
            raise InputError(
                f"{admin.directory} trusts no council that could approve a call",
                "run `vera init` to create one, or `vera council trust ID`",
                kind="unknown_council",
            )
        selected_council = admin.councils.find_council(council)
        if rule is None and DEFAULT_COUNCIL_RULE in selected_council.charter.rules:
            rule = DEFAULT_COUNCIL_RULE
        quoted_rule = json.dumps(select_rule(selected_council.charter, rule), ensure_ascii=False)
        text = _TEMPLATE.format(council=selected_council.id, rule=quoted_rule)
        return PolicyFile(path, GateConfig.from_toml(text, str(path), for_hook=True), text)

    config = read_policy_file(path)
    hint = "edit that file, or name another with --config"
    if council is not None and admin.councils.find_council(council).id != config.council:
        raise InputError(f"{path} names another council than {quote_untrusted(council)}", hint)
    if rule is not None:
        file_rule = SettingsDocument.from_file(path).get_value("policy", "council_rule")
        if rule != (file_rule or DEFAULT_COUNCIL_RULE):
            raise InputError(f"{path} names another rule than {quote_untrusted(rule)}", hint)
    return PolicyFile(path, config, None)


def read_policy_file(path: Path) -> GateConfig:
    try:
        with path.open("rb") as file:
            text = files.decode_text(files.read_user_file(file, str(path)))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    return GateConfig.from_toml(text, str(path), for_hook=True)
