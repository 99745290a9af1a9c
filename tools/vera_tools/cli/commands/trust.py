"""Commands that show and change which keys this node trusts."""

import json
import sys
from collections.abc import Iterator
from typing import Annotated, Literal

from vera import Level, Node
from vera.errors import InputError, Refused
from vera.text.formatting import format_count, format_timestamp
from vera.transparency.checkpoint import Quorum
from vera.trust.levels import LEVELS_BY_NAME
from vera.trust.resolution import ResolvedTrust
from vera.wire.canonical import Json
from vera_tools.cli.context import STANDARD_STREAM, CommandContext, describe_source
from vera_tools.cli.declaration import create_app, register_command
from vera_tools.cli.options import (
    AgentOption,
    LocalNameOption,
    QuorumOption,
    WitnessesOption,
    YesOption,
    make_flag,
    make_level_option,
    make_option,
    make_output_option,
)
from vera_tools.cli.output_files import write_text
from vera_tools.cli.parameter_types import LevelName
from vera_tools.cli.sync_output import print_published_result
from vera_tools.cli.tables import format_table

_MAX_TREE_INDENT_LEVELS = 20

app = create_app()


@register_command(
    app,
    "allow",
    "vera allow --agent KEY --level poster --name ci",
    "vera allow --agent ci --level observer",
)
def allow_key(
    context: CommandContext,
    *,
    agent: AgentOption,
    level_name: Annotated[
        Literal[LevelName, "none"],
        make_level_option("An observer's messages are held; none removes the key from the list."),
    ] = "poster",
    name: LocalNameOption = None,
    yes: YesOption = False,
) -> None:
    """Set a key's level on this node only, and on a relay in its directory.

    At a terminal, it asks before it changes who may read or post on that relay.
    """
    node, output = context.get_node(), context.output
    level = LEVELS_BY_NAME.get(level_name)
    if node.members.has_local_relay():
        # The relay may hold permits that this node has not read.
        sync_error = node.sync_if_joined(push=False).pull_error
        if sync_error:
            hint = "the grants shown may be out of date"
            output.print_warning(f"could not sync: {sync_error.message}", hint)
    effect = node.members.plan_allow(agent, level, name)
    key = effect.key
    relay_access = effect.describe_relay_access()
    if effect.has_relay_access_changed and not yes and sys.stdin.isatty():
        output.print_notice(f"{node.lookup.format_key(key)}: {effect.format_levels()}")
        output.print_notice(f"After this change: {relay_access}")
        if not context.confirm_action("Change the allow-list?"):
            raise Refused("the allow-list was not changed", kind="declined")

    previous_entry = str(node.trust.get_policy().allowed.get(key, "none"))
    node.allow(key, level, name)
    effective_level = str(node.trust.get_policy().get_level(key))
    undo_command = context.format_command(f"allow --agent {key} --level {previous_entry}")
    relay_permissions = {"may_read": effect.after.can_read, "may_post": effect.after.can_post}
    result = {
        "agentId": key,
        "level": effective_level,
        "name": node.lookup.get_assigned_name(key),
        "relay_access": relay_permissions if effect.has_local_relay else None,
        "undo": undo_command,
    }
    lines = [f"{node.lookup.format_key(key)} is now: {effective_level}"]
    if relay_access:
        lines += [relay_access, f"To undo: {undo_command}"]
    context.print_result(result, lines)


@register_command(
    app, "trust", "vera trust", "vera trust --root KEY", "vera trust --out trust-bundle.json"
)
def manage_trust(
    context: CommandContext,
    *,
    root_key: Annotated[
        str | None, make_option("--root", "KEY", "Trust this key, and every key that it admits.")
    ] = None,
    operator_key: Annotated[
        str | None, make_option("--operator", "KEY", "Trust this key's verdicts on applicants.")
    ] = None,
    legacy_operator_key: Annotated[
        str | None,
        make_option("--legacy-operator", "KEY", "As --operator, for verdicts that name no key."),
    ] = None,
    witnesses: WitnessesOption = (),
    quorum_size: QuorumOption = None,
    no_witnesses: Annotated[
        bool, make_flag("--no-witnesses", "Require no witness. --witness replaces the whole list.")
    ] = False,
    key_to_remove: Annotated[
        str | None, make_option("--remove", "KEY", "Stop trusting this root or operator.")
    ] = None,
    output_file: Annotated[str | None, make_output_option("Write the permits as a bundle.")] = None,
) -> None:
    """Show the grants as of the last sync, or change roots and witnesses."""
    node = context.get_node()
    if root_key is not None:
        node.trust.add_anchor("roots", root_key)
    if operator_key is not None:
        node.trust.add_anchor("operators", operator_key)
    if legacy_operator_key is not None:
        node.trust.add_anchor("legacyOperators", legacy_operator_key)
    has_witness_options = bool(witnesses) or quorum_size is not None
    if no_witnesses and has_witness_options:
        raise InputError("--no-witnesses contradicts --witness and --quorum", kind="usage")
    if no_witnesses or has_witness_options:
        node.trust.require_witnesses(Quorum.from_keys(witnesses, quorum_size))
    if key_to_remove is not None:
        node.trust.remove_anchor(key_to_remove)
    if output_file is not None:
        bundle = node.members.bundles.export_trust_bundle()
        write_text(context, output_file, json.dumps(bundle, indent=2) + "\n")
    if output_file != STANDARD_STREAM:
        context.print_result(_serialize_trust(node), _format_trust(node))


def _list_operators(node: Node) -> list[str]:
    anchors = node.trust.get_anchors()
    return sorted(anchors.operators | anchors.legacy_operators)


def _serialize_trust(node: Node) -> dict[str, Json]:
    policy = node.trust.get_policy()
    quorum = node.trust.get_anchors().quorum
    grants = [
        {
            "agentId": key,
            "name": node.lookup.get_assigned_name(key),
            "shared_name": node.lookup.get_shared_name(key),
            "conflicting_name": node.lookup.get_conflicting_name(key),
            "first_key": policy.list_party_keys(key)[0],
            "level": str(Level(grant.level)),
            "rank": grant.rank,
            "issuer": grant.issuer,
            "notAfter": grant.not_after,
            "invite": grant.invite,
        }
        for key, grant in policy.trust.effective_grants.items()
    ]
    return {
        "roots": sorted(node.trust.get_roots()),
        "levels": {key: str(level) for key, level in policy.levels.items()},
        "grants": grants,
        "allowed": {key: str(level) for key, level in policy.allowed.items()},
        "revoked": sorted(policy.trust.revoked),
        "operators": _list_operators(node),
        "witnesses": [str(witness) for witness in quorum.witnesses] if quorum else [],
        "quorum": quorum.threshold if quorum else None,
    }


def _format_trust(node: Node) -> Iterator[str]:
    policy = node.trust.get_policy()
    rows = list(_create_tree_rows(node, policy.trust))
    for key, level in policy.allowed.items():
        rows.append((_format_full_key(node, key), str(level), "on this node's allow-list"))
    for key in _list_operators(node):
        rows.append((_format_full_key(node, key), "operator", ""))
    # A withdrawn invite is a revoked key too, but `vera invite --list` shows those.
    invite_keys = node.trust.list_invite_keys() if policy.trust.revoked else set()
    for key, revoker_key in sorted(policy.trust.revoked.items()):
        if key not in invite_keys:
            revoker_label = node.lookup.format_key(revoker_key)
            rows.append((_format_full_key(node, key), "revoked", f"by {revoker_label}"))
    yield from format_table(("KEY", "LEVEL", "HOW"), rows)
    if quorum := node.trust.get_anchors().quorum:
        yield f"Each relay must be cosigned by {quorum}:"
        for witness in quorum.witnesses:
            yield f"  {witness}"


def _create_tree_rows(node: Node, trust: ResolvedTrust) -> Iterator[tuple[str, str, str]]:
    for key, grant in trust.walk_tree():
        if grant.issuer is None:
            first_key = node.trust.get_policy().list_party_keys(key)[0]
            origin = "root" if first_key == key else f"root; its first key was {first_key}"
        elif grant.invite:
            origin = "invited"
        else:
            origin = "granted"
        if grant.not_after:
            origin += f", until {format_timestamp(int(grant.not_after))}"
        if conflicting_name := node.lookup.get_conflicting_name(key):
            origin += f"; its name {conflicting_name} conflicts with another key"
        label = _format_full_key(node, key)
        if grant.rank:
            indent = "   " * min(grant.rank - 1, _MAX_TREE_INDENT_LEVELS)
            label = f"{indent}+- {label}"
        yield label, str(Level(grant.level)), origin


def _format_full_key(node: Node, key: str) -> str:
    name = node.lookup.get_name(key)
    return f"{key} {name}" if name else key


@register_command(app, "adopt", "vera adopt --bundle trust-bundle.json")
def adopt_permits(
    context: CommandContext,
    *,
    bundle_file: Annotated[
        str, make_option("--bundle", "FILE", "A trust bundle, or a list of permits.")
    ],
    root_key: Annotated[
        str | None, make_option("--root", "KEY", "Also trust this key as a root.")
    ] = None,
) -> None:
    """Import permits from a file. They count only under a root that you trust."""
    adoption = context.get_node().members.bundles.adopt_permits(
        context.read_json(bundle_file), describe_source(bundle_file), root_key
    )
    result = {
        "added": adoption.added_count,
        "known": adoption.existing_count,
        "untrusted_roots": adoption.untrusted_roots,
    }
    added_permits = format_count(adoption.added_count, "new permit")
    heading = f"Adopted {added_permits}, {adoption.existing_count:,} known"
    lines = []
    for key in adoption.untrusted_roots:
        lines += [
            f"The file names {key} as a root, which this node does not trust. "
            "If its owner confirms it:",
            "  " + context.format_command(f"trust --root {key}"),
        ]
    if adoption.posted:
        print_published_result(context, adoption.posted, result, heading, *lines)
    else:
        context.print_result(result, [heading, *lines])
