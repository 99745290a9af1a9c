"""Commands that write and verify proofs, which need no access to the relay."""

from typing import Annotated, NamedTuple

from vera.errors import InputError, Invalid
from vera.text.escaping import quote_untrusted
from vera.text.formatting import format_count, format_timestamp
from vera.transparency.checkpoint import Quorum
from vera.transparency.proofs import (
    ForkProof,
    InclusionProof,
    SplitViewProof,
    parse_and_verify_proof,
)
from vera.wire import keys
from vera.wire.canonical import Json
from vera_tools.cli.context import STANDARD_STREAM, CommandContext
from vera_tools.cli.declaration import create_app, register_command
from vera_tools.cli.options import (
    OutputFileOption,
    QuorumOption,
    SingleUrlOption,
    WitnessesOption,
    make_argument,
    make_option,
)
from vera_tools.cli.output_files import write_text

app = create_app()


class _ProofSummary(NamedTuple):
    subject_key: str  # the relay or the sender that the proof is about
    fields: dict[str, Json]
    statement: str


@register_command(app, "checkpoint", "vera checkpoint --out mine.txt")
def write_checkpoint(
    context: CommandContext, *, url: SingleUrlOption = None, output_file: OutputFileOption
) -> None:
    """Write the last verified checkpoint, for `vera audit --checkpoint`."""
    node = context.get_node()
    relay = node.get_relay(url)
    checkpoint = node.relays.get_checkpoint(relay)
    if checkpoint is None:
        raise InputError(f"this node has no checkpoint of {relay.url}", "run `vera sync`")
    write_text(context, output_file, str(checkpoint))
    description = f"a checkpoint of {format_count(checkpoint.size, 'line')}"
    _report_output_file(context, output_file, checkpoint.to_json(), description)


@register_command(
    app,
    "proof",
    "vera proof 3f2a91c0 --out deploy.tlog-proof",
    "vera proof --fork ci --out fork.json",
)
def write_proof(
    context: CommandContext,
    *,
    message_id: Annotated[str | None, make_argument("ID", "The message.")] = None,
    forked_key: Annotated[
        str | None,
        make_option("--fork", "KEY", "Prove instead that this key signed two histories."),
    ] = None,
    url: SingleUrlOption = None,
    output_file: OutputFileOption,
) -> None:
    """Write proof that a relay logged a message. The file contains the message."""
    if message_id is not None and forked_key is None:
        proof = context.get_node().prove_inclusion(message_id, url)
        fields = {
            "id": proof.verify_proof().id,
            "index": proof.index,
            "size": proof.checkpoint.size,
        }
        write_text(context, output_file, str(proof))
        _report_output_file(context, output_file, fields, f"proof of position {proof.index:,}")
    elif forked_key is not None and message_id is None:
        fork_proof = context.get_node().prove_fork(forked_key)
        write_text(context, output_file, str(fork_proof))
        fields = {"from": fork_proof.first.sender}
        _report_output_file(context, output_file, fields, "proof of a fork")
    else:
        raise InputError("give a message's ID, or --fork KEY", kind="usage")


def _report_output_file(
    context: CommandContext, output_file: str, fields: dict[str, Json], description: str
) -> None:
    if output_file != STANDARD_STREAM:
        summary = f"Wrote {description} to {output_file}"
        context.print_result({"out": output_file, **fields}, [summary])


@register_command(
    app,
    "verify-proof",
    "vera verify-proof deploy.tlog-proof --key RELAY_KEY",
    "vera verify-proof fork.json",
)
def verify_proof(
    context: CommandContext,
    *,
    file_name: Annotated[str, make_argument("FILE", "The proof; - for stdin.")],
    expected_key: Annotated[
        str | None,
        make_option("--key", "KEY", "The key that it must be about. Default: a joined relay's."),
    ] = None,
    witnesses: WitnessesOption = (),
    quorum_size: QuorumOption = None,
) -> None:
    """Verify a proof of inclusion, of a fork or of a split view, offline."""
    if expected_key is not None and not keys.is_key(expected_key):
        raise InputError(f"--key takes a full key, not {quote_untrusted(expected_key)}")
    quorum = Quorum.from_keys(witnesses, quorum_size)
    proof = parse_and_verify_proof(context.read_text(file_name).strip() + "\n")
    match proof:
        case InclusionProof():
            summary = _verify_inclusion(context, proof, expected_key, quorum)
        case ForkProof():
            summary = _summarize_fork(proof)
        case SplitViewProof():
            summary = _summarize_split_view(proof)
    if expected_key not in (None, summary.subject_key):
        raise Invalid("other_key", f"the proof is about {summary.subject_key}, not {expected_key}")
    result = {"valid": True, "key": summary.subject_key, **summary.fields}
    context.print_result(result, [f"Proven: {summary.statement}."])


def _verify_inclusion(
    context: CommandContext, proof: InclusionProof, expected_key: str | None, quorum: Quorum | None
) -> _ProofSummary:
    checkpoint = proof.checkpoint
    envelope = proof.verify_proof()
    if expected_key is None:
        if not _has_joined_relay(context, checkpoint.relay):
            raise InputError(
                "anyone can make a log, so this needs the key of the relay that you mean",
                f"add --key KEY; the file names {checkpoint.relay}",
                kind="no_pin",
            )
        quorum = quorum or context.get_node().trust.get_anchors().quorum
    fields: dict[str, Json] = {
        "kind": "inclusion",
        "id": envelope.id,
        "from": envelope.sender,
        "index": proof.index,
        "size": checkpoint.size,
        "witnessed": None,
    }
    statement = (
        f"{envelope.id} from {envelope.sender} is at position {proof.index:,} of {checkpoint.relay}"
    )
    if quorum:
        witness_status = quorum.get_witness_status([checkpoint])
        if not witness_status:
            raise Invalid("not_witnessed", f"its checkpoint is not cosigned by {quorum}")
        fields["witnessed"] = witness_status.to_json(checkpoint.size)
        statement += f", witnessed at {format_timestamp(witness_status.witnessed_at_ms)}"
    return _ProofSummary(checkpoint.relay, fields, statement)


def _has_joined_relay(context: CommandContext, relay_key: str) -> bool:
    if not context.has_identity():
        return False
    return any(relay.key == relay_key for relay in context.get_node().relays.list_relays())


def _summarize_fork(proof: ForkProof) -> _ProofSummary:
    first, second = proof.first, proof.second
    seq = max(first.seq, second.seq)
    return _ProofSummary(
        first.sender,
        {"kind": "fork", "fault": "sender", "seq": seq, "ids": [first.id, second.id]},
        f"the sender {first.sender} signed two histories, which part at seq {seq}",
    )


def _summarize_split_view(proof: SplitViewProof) -> _ProofSummary:
    shorter, longer = proof.shorter, proof.longer
    return _ProofSummary(
        shorter.relay,
        {"kind": "split_view", "fault": "relay", "sizes": [shorter.size, longer.size]},
        f"the relay {shorter.relay} signed two versions of its first {shorter.size:,} lines",
    )
