"""The checks of a person's key, relay, service, clock, policy and council."""

from pathlib import Path

from vera import Node, limits
from vera.errors import Unreachable, VeraError
from vera.gate.required_rules import check_charter
from vera.governance.service import is_key_exposed
from vera.policy.config import GateConfig
from vera.policy.evaluation import list_approval_requirements
from vera.sync.results import RelayResult
from vera.text.escaping import escape_untrusted
from vera_tools.protect.policy_file import read_policy_file
from vera_tools.setup.checks import Check, CheckBuilder, format_run_fix
from vera_tools.setup.service.control import find_own_relay, get_service_status


def check_key(node: Node) -> Check:
    builder = CheckBuilder("key")
    if node.identity.is_locked:
        return builder.build_success("locked")
    seats = node.councils.find_seats(node.key)
    charters = (node.councils.find_council(seat.council_id).charter for seat in seats)
    if seats and all(node.key in charter.passkeys for charter in charters):
        return builder.build_success("not locked; it cannot vote, because your passkey does")
    message = "not locked, so any program of this user can sign with it"
    fix = format_run_fix(node.directory, "lock")
    if is_key_exposed(node.identity) and node.councils.has_human_seat():
        return builder.build_failure(message, fix)
    return builder.build_warning(message, fix)


def check_service(node: Node, results: list[RelayResult]) -> Check:
    builder = CheckBuilder("service")
    own_relay = find_own_relay(node)
    if own_relay is None and results:
        return builder.build_success("not needed, because the relay runs elsewhere")
    start_fix = format_run_fix(node.directory, "service start")
    status = get_service_status(node.directory)
    if status.is_running and status.autostart:
        return builder.build_success(f"running, and {status.autostart} starts it at login")
    if status.is_running:
        return builder.build_success("running until the next reboot")
    if status.supervisor_pid is not None:
        return builder.build_failure(status.summary, f"see {status.log_path}, then {start_fix}")
    if own_relay and any(item.pulled and item.relay.key == own_relay.key for item in results):
        message = "stopped; the relay was started by other means"
        return builder.build_warning(
            message, f"to restart it after a crash, end it and {start_fix}"
        )
    return builder.build_failure("stopped", start_fix)


def check_relay(node: Node, result: RelayResult) -> Check:
    builder = CheckBuilder("relay")
    if result.error is None:
        return builder.build_success(f"{result.relay.url} is reachable")
    own_relay = find_own_relay(node)
    if isinstance(result.error, Unreachable) and own_relay and own_relay.key == result.relay.key:
        return builder.build_failure(
            result.error.message, format_run_fix(node.directory, "service start")
        )
    return builder.convert_error(result.error, "check the network, or ask the relay's operator")


def check_clock(result: RelayResult) -> Check:
    builder = CheckBuilder("clock")
    skew_ms = result.clock_skew_ms
    if abs(skew_ms) <= limits.MAX_CLOCK_SKEW_MS:
        max_minutes = limits.MAX_CLOCK_SKEW_MS // limits.MINUTE_MS
        return builder.build_success(f"within {max_minutes} minutes of the relay's")
    direction = "ahead of" if skew_ms > 0 else "behind"
    message = f"{abs(skew_ms) // 1000:,} s {direction} that of {result.relay.url}"
    return builder.build_failure(
        message, "correct the clock that is wrong, or ballots may not count"
    )


def check_policy(node: Node, path: Path) -> tuple[Check, GateConfig | None]:
    """Return the check, and the configuration if it loads."""
    builder = CheckBuilder("policy")
    if not path.exists():
        init_fix = f"restore it, or {format_run_fix(node.directory, 'init')}"
        return builder.build_failure(f"{path} is missing", init_fix), None
    try:
        config = read_policy_file(path)
    except VeraError as error:
        return builder.convert_error(error, f"correct {path}"), None
    if config.policy.is_observing:
        message = f"{path} only observes, and stops no call"
        return builder.build_warning(message, 'set `mode = "enforce"` in it'), config
    return builder.build_success(f"{path} loads"), config


def check_lockout(node: Node) -> list[Check]:
    """Return a warning for each way in which a trusted council could become impossible to amend."""
    builder = CheckBuilder("lockout")
    checks = []
    for council in node.councils.list_councils():
        fix = "to change a rule, use `vera council amend`"
        if node.councils.find_critical_credentials(council.charter):
            fix = f"a member runs `vera key recovery-code`; {fix}"
        if council.charter.passkeys:
            fix += "; for a second passkey, use `vera passkey enroll`"
        for warning in node.councils.list_warnings(council.charter):
            message = f"in {escape_untrusted(council.name)}, {warning}"
            checks.append(builder.build_warning(message, fix))
    return checks


def check_council(node: Node, config: GateConfig, policy_path: Path) -> Check:
    builder = CheckBuilder("council")
    try:
        council = node.councils.find_council(config.council)
    except VeraError as error:
        return builder.convert_error(error, f"correct `council` in {policy_path}")
    if council.is_frozen:
        message = "the council is frozen, so no call can be approved"
        return builder.build_failure(message, "see `vera council show`")
    charter = council.charter
    try:
        # Every member may propose, so only a missing rule raises.
        member_key = next(iter(charter.listed_keys), node.key)
        check_charter(charter, list_approval_requirements(config.policy), member_key)
    except VeraError as error:
        fix = f"correct {policy_path}, or add the rule with `vera council amend`"
        return builder.build_failure(f"{error.message}; {error.hint}", fix)
    access_policy = node.trust.get_policy()
    revoked_names = [name for key, name in charter.names.items() if access_policy.is_revoked(key)]
    if revoked_names:
        message = f"the keys of these members are revoked: {', '.join(revoked_names)}"
        fix = "use `vera council replace`, `vera council remove` or `vera council amend`"
        return builder.build_warning(escape_untrusted(message), fix)
    return builder.build_success(f"{escape_untrusted(council.name)} has the policy's rules")
