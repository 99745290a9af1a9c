"""Commands that write and list attestations."""

import os
from pathlib import Path
from typing import Annotated

from vera import Decision, Node
from vera.errors import InputError, Refused
from vera.system.clock import get_time_ms
from vera.text.escaping import escape_untrusted
from vera.text.formatting import format_count, format_timestamp
from vera.wire.canonical import Json
from vera_tools.cli.context import STANDARD_STREAM, CommandContext
from vera_tools.cli.declaration import create_app, register_command
from vera_tools.cli.options import (
    CouncilFilterOption,
    LimitOption,
    OfflineOption,
    OutputFileOption,
    ProposalArgument,
    make_argument,
    make_flag,
    make_option,
    make_output_option,
)
from vera_tools.cli.output_files import create_output_directory, write_json
from vera_tools.cli.sync_output import print_published_result, refresh_node
from vera_tools.cli.tables import format_table
lazy from vera.governance import sov3

_MAX_TITLE_LENGTH = 60

DiscloseOption = Annotated[
    bool, make_flag("--disclose", "Put a private action into the file, unencrypted.")
]

app = create_app()


@register_command(
    app,
    "attest",
    "vera attest 3f2a91c0 --out deploy.attestation.json",
    "vera attest 3f2a91c0 --out full.json --disclose --prove",
)
def create_attestation(
    context: CommandContext,
    *,
    proposal: ProposalArgument,
    output_file: OutputFileOption,
    disclose: DiscloseOption = False,
    prove: Annotated[
        bool, make_flag("--prove", "Add proofs that the relay logged each ballot.")
    ] = False,
    announce: Annotated[
        bool, make_flag("--announce/--no-announce", "Publish it to the other nodes (the default).")
    ] = True,
    offline: OfflineOption = False,
) -> None:
    """Seal a decision, approved or not, into a file that anyone can recount."""
    attestations = context.get_node().attestations
    # The attestation is announced only after the file has been written.
    attestation = attestations.create_attestation(
        proposal, disclose=disclose, prove=prove, announce=False, offline=offline
    )
    write_json(context, output_file, attestation.document)
    posted = attestations.announce_attestation(attestation, push=not offline) if announce else None
    if output_file == STANDARD_STREAM:
        return
    decision = attestation.decision
    result = decision.to_json(get_time_ms()) | {"out": output_file}
    outcome = "an approval" if decision.approved else f"a denial ({decision.reason})"
    heading = f"Wrote {outcome} to {output_file}"
    instruction = f"To check it:  {_format_verify_command(decision, output_file)}"
    if posted:
        print_published_result(context, posted, result, heading, instruction)
    else:
        context.print_result(result, [heading, instruction])


def _format_verify_command(decision: Decision, file_name: str) -> str:
    command = f"vera verify-attestation {file_name} --council {decision.proposal.council}"
    if len(decision.charter.rules) > 1:
        command += f" --rule {escape_untrusted(decision.proposal.rule)}"
    return command


@register_command(
    app, "attestations", "vera attestations", "vera attestations 3f2a91c0 --out deploy.json"
)
def list_attestations(
    context: CommandContext,
    *,
    proposal: Annotated[str | None, make_argument("PROPOSAL", "Only this proposal's.")] = None,
    council: CouncilFilterOption = None,
    output_file: Annotated[
        str | None, make_output_option("Save the newest that is listed.")
    ] = None,
    output_directory: Annotated[
        str | None, make_option("--save", "DIRECTORY", "Save each that is listed.")
    ] = None,
    disclose: DiscloseOption = False,
    limit: LimitOption = 20,
    offline: OfflineOption = False,
) -> None:
    """List the valid attestations that members have announced, and save them."""
    sync_error = refresh_node(context, offline=offline).pull_error
    node = context.get_node()
    announcements = node.attestations.list_announcements(council, proposal, limit)

    exports = []
    if output_file:
        if not announcements:
            message = "no such attestation has been announced"
            raise sync_error or InputError(message, "see `vera attest`")
        exports.append((output_file, announcements[0]))
    if output_directory:
        create_output_directory(Path(output_directory))
        for announcement in announcements:
            file_name = os.path.join(output_directory, f"{announcement.digest[:16]}.json")
            exports.append((file_name, announcement))
    saved_files = []
    for file_name, announcement in exports:
        document = node.attestations.export_announcement(announcement, disclose=disclose)
        write_json(context, file_name, document)
        saved_files.append(file_name)
    if output_file == STANDARD_STREAM:
        return

    entries = [
        {
            **announcement.decision.to_json(get_time_ms()),
            "attestation": announcement.digest,
            "sealer": announcement.document["sealer"],
            "sealed_at": announcement.document["sealed_at"],
        }
        for announcement in announcements
    ]
    lines = _format_attestations(node, entries)
    lines += [f"Wrote {file_name}" for file_name in saved_files]
    context.print_result({"attestations": entries, "saved": saved_files}, lines, sync_error)


def _format_attestations(node: Node, entries: list[dict[str, Json]]) -> list[str]:
    rows = [
        (
            entry["proposal"][:16],
            "executed" if entry["executed_at"] else entry["reason"],
            node.lookup.format_key(entry["sealer"]),
            format_timestamp(int(entry["sealed_at"])),
            f'"{entry["title"][:_MAX_TITLE_LENGTH]}"',
        )
        for entry in entries
    ]
    header = ("PROPOSAL", "RESULT", "SEALED BY", "AT", "TITLE (UNTRUSTED)")
    return format_table(header, rows) or ["No attestations."]


@register_command(
    app,
    "collect-votes",
    "vera collect-votes prop-42 --sov3-url http://localhost:3101 --out meok.json",
)
def collect_votes(
    context: CommandContext,
    *,
    proposal_id: Annotated[str, make_argument("PROPOSAL_ID", "The proposal's id on the server.")],
    sov3_url: Annotated[str, make_option("--sov3-url", "URL", "The SOV3 server.")],
    output_file: Annotated[
        str | None, make_output_option("Write the attestation, if the proposal has passed.")
    ] = None,
) -> None:
    """Count an SOV3 server's unsigned votes, and sign a MEOK attestation.

    It signs with the seed in the file $MEOK_BFT_KEY_FILE, or else with this node's key.
    """
    signer = sov3.load_configured_issuer() or context.get_node().identity.signer
    result = sov3.collect_votes(sov3_url, proposal_id, signer)
    attestation = result["attestation"]
    if output_file and attestation:
        write_json(context, output_file, attestation)
    lines = [f"{format_count(len(result['votes']), 'vote')}, unsigned."]
    if not result["bft_passed"]:
        context.print_result(result, lines, Refused("it has not passed", kind="threshold_failed"))
    elif output_file != STANDARD_STREAM:
        lines.append(f"It has passed, according to {attestation['public_key']} alone.")
        context.print_result(result, lines)
