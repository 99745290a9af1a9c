"""The command that erases a message."""

from vera.errors import Refused
from vera.wire.envelope import Envelope
from vera_tools.cli.context import CommandContext
from vera_tools.cli.declaration import create_app, register_command
from vera_tools.cli.options import MessageIdArgument, YesOption
from vera_tools.cli.sync_output import print_sync_warnings

app = create_app()


@register_command(app, "erase", "vera erase 3f2a91c0", "vera erase 3f2a91c0 --yes")
def erase_message(
    context: CommandContext, *, message_id: MessageIdArgument, is_confirmed: YesOption = False
) -> None:
    """Erase your own message or, as an admin, anyone's. It cannot be undone.

    Its text and attachments leave the relay now, and each node at its next sync. The log records
    who erased it. Repeat the command to check the relays again.
    """
    node = context.get_node()
    if not is_confirmed:
        target, envelope = node.erasures.plan_erasure(message_id)
        message_id = target.digest.hex()
        if envelope and not context.confirm_action(_format_question(context, envelope)):
            raise Refused("nothing was erased", kind="not_confirmed")
    erased = node.erase(message_id)
    if erased.unconfirmed_relays:
        locations = f"on this node, but not yet at {', '.join(erased.unconfirmed_relays)}"
    elif node.relays.list_relays():
        locations = "on this node and at its relays. Other nodes erase it at their next sync"
    else:
        locations = "on this node, which has joined no relay"
    lines = [
        f"Erased {erased.id} {locations}.",
        "Someone may have read it. If it held a credential, replace that credential.",
    ]
    print_sync_warnings(context, erased.record.sync, erased.error)
    context.print_result(erased.to_json(), lines, erased.error)


def _format_question(context: CommandContext, envelope: Envelope) -> str:
    sender = context.get_node().lookup.format_key(envelope.sender)
    return f"Permanently erase message {envelope.id}, seq {envelope.seq} of {sender}?"
