"""Commands that write messages."""

from typing import Annotated

from vera.errors import InputError, Refused
from vera.sync.results import Posted
from vera.system.clock import get_time_ms
from vera.text.formatting import format_count
from vera.wire.canonical import Json
from vera.wire.envelope import TYPES
from vera.wire.strict_json import parse_strict_json
from vera_tools.cli.context import CommandContext
from vera_tools.cli.declaration import create_app, register_command
from vera_tools.cli.options import (
    PUSH_FLAG,
    MessageIdArgument,
    PushOption,
    RawBodyOption,
    TokenOption,
    make_argument,
    make_duration_option,
    make_flag,
    make_option,
    make_wait_option,
)
from vera_tools.cli.sync_output import print_published_result

TextArgument = Annotated[str | None, make_argument("TEXT", 'Sent as {"text": TEXT}.')]
TopicOption = Annotated[str | None, make_option("--topic", "TOPIC", "Up to 64 characters.")]
BodyOption = Annotated[str | None, make_option("--body", "JSON", "The body, instead of TEXT.")]
BodyFileOption = Annotated[
    str | None, make_option("--body-file", "FILE", "A JSON file with the body; - for stdin.")
]
RecipientsOption = Annotated[
    tuple[str, ...], make_option("--to", "KEY", "Encrypt to this key or name; repeatable.")
]
IdempotencyKeyOption = Annotated[
    str | None,
    make_option("--idempotency-key", "TEXT", "A retry with the same value signs nothing new."),
]
AttachOption = Annotated[
    tuple[str, ...], make_option("--attach", "FILE", "Attach a file of up to 100 MiB; repeatable.")
]

app = create_app()


@register_command(
    app,
    "post",
    'vera post "build 412 is green" --topic ci',
    "vera post --type request --topic review --body-file request.json --expires 1h",
    'vera post --to ana "the staging password has changed"',
    'vera post "the failing run" --attach build.log',
    'vera post --reply-to 3f2a91c0 "on it"',
)
def post_message(
    context: CommandContext,
    *,
    text: TextArgument = None,
    topic: TopicOption = None,
    body_json: BodyOption = None,
    body_file: BodyFileOption = None,
    recipients: RecipientsOption = (),
    idempotency_key: IdempotencyKeyOption = None,
    attached_files: AttachOption = (),
    message_type: Annotated[
        str | None, make_option("--type", "TYPE", f"{', '.join(TYPES)}. Default: announce.")
    ] = None,
    reply_to: Annotated[
        str | None, make_option("--reply-to", "ID", "The message that this answers.")
    ] = None,
    lifetime_ms: Annotated[
        int | None, make_duration_option("--expires", "After this long it must not be acted on.")
    ] = None,
    push_flag: Annotated[bool | None, PUSH_FLAG] = None,
    url: Annotated[
        str | None, make_option("--url", "URL", "The relay, which is joined if it is the first.")
    ] = None,
    token: TokenOption = None,
) -> None:
    """Sign a message and publish it.

    If no relay accepts the message now, it stays in the outbox until the next sync.
    """
    body = _read_body(context, text, body_json, body_file, attached_files)
    # Without either flag, the message is published if there is a relay, and stored otherwise.
    push = push_flag is not False
    if not push and url is not None:
        raise InputError("--no-push and --url contradict each other", "drop one of them")
    node = context.get_node()
    if push_flag and url is None and not node.relays.list_relays():
        raise InputError("--push needs a relay", "run `vera join --url URL` first")
    posted = node.post(
        body,
        type=message_type,
        topic=topic,
        to=recipients,
        reply_to=reply_to,
        expires=None if lifetime_ms is None else get_time_ms() + lifetime_ms,
        push=push,
        idempotency_key=idempotency_key,
        url=url,
        token=token if push else None,
        attachments=attached_files,
    )
    _print_posted(context, posted, "Posted")


@register_command(app, "retract", 'vera retract 3f2a91c0 --reason "wrong build"')
def retract_message(
    context: CommandContext,
    *,
    message_id: MessageIdArgument,
    reason: Annotated[
        str | None, make_option("--reason", "TEXT", "Shown with the withdrawn message.")
    ] = None,
    push: PushOption = True,
) -> None:
    """Withdraw your own message or, as an admin, anyone's.

    Inboxes stop showing it. It stays in every log, unless you use `vera erase`.
    """
    posted = context.get_node().retract(message_id, reason, push=push)
    _print_posted(context, posted, "Retracted with")


@register_command(
    app,
    "ask",
    'vera ask --to reviewer "is 412 safe to merge?" --wait 5m',
    "vera ask --topic sum --body-file numbers.json --json --raw",
)
def ask_question(
    context: CommandContext,
    *,
    text: TextArgument = None,
    topic: TopicOption = None,
    body_json: BodyOption = None,
    body_file: BodyFileOption = None,
    recipients: RecipientsOption = (),
    idempotency_key: IdempotencyKeyOption = None,
    attached_files: AttachOption = (),
    wait_seconds: Annotated[
        float, make_wait_option("How long to wait before the request expires. Default: 60.")
    ] = 60.0,
    raw: RawBodyOption = False,
) -> None:
    """Post a request, and wait for the first reply from an allowed key."""
    body = _read_body(context, text, body_json, body_file, attached_files)
    outcome = context.get_node().ask(
        body,
        to=recipients,
        topic=topic,
        wait=wait_seconds,
        idempotency_key=idempotency_key,
        attachments=attached_files,
    )
    result = outcome.posted.to_json() | {"reply": None, "held": outcome.held}
    if outcome.reply:
        result["reply"] = outcome.reply.to_json(raw=raw)
        context.print_result(result, [outcome.reply.framed])
        return
    hint = None
    if outcome.held:
        hint = f"{format_count(outcome.held, 'answer')} held; see `vera inbox --held`"
    message = f"the request {outcome.posted.id} expired with no reply"
    context.print_result(result, [], outcome.error or Refused(message, hint, kind="no_reply"))


@register_command(
    app, "profile", "vera profile --name reviewer --skill python --skill security", "vera profile"
)
def manage_profile(
    context: CommandContext,
    *,
    name: Annotated[
        str | None, make_option("--name", "NAME", "Your name. Peers see it as a claim.")
    ] = None,
    skills: Annotated[
        tuple[str, ...], make_option("--skill", "WORD", "Repeatable. Replaces the current list.")
    ] = (),
    clear: Annotated[bool, make_flag("--clear", "Discard the current name and skills.")] = False,
    push: PushOption = True,
) -> None:
    """Show or change this key's name and skills, which `vera peers` lists."""
    node = context.get_node()
    posted = None
    if name is not None or skills or clear:
        previous_profile = node.get_profile()
        if previous_profile and not clear:
            name = name or previous_profile.claimed_name
            skills = skills or previous_profile.claimed_skills
        posted = node.set_profile(name, skills, push=push)

    profile = node.get_profile()
    current_name = profile.claimed_name if profile else None
    current_skills = list(profile.claimed_skills) if profile else []
    result = {"name": current_name, "skills": current_skills}
    summary = f"{current_name or 'No name'}; skills: {', '.join(current_skills) or 'none'}"
    if posted:
        print_published_result(context, posted, result, summary)
    else:
        context.print_result(result, [summary])


def _print_posted(context: CommandContext, posted: Posted, prefix: str) -> None:
    details = f"seq {posted.seq}"
    if posted.to:
        recipient_labels = [context.get_node().lookup.format_key(key) for key in posted.to]
        details += f", private to {', '.join(recipient_labels)}"
    lines = [f"  {item.digest}  {item.name} ({item.size:,} bytes)" for item in posted.attachments]
    print_published_result(
        context, posted, posted.to_json(), f"{prefix} {posted.id} ({details})", *lines
    )


def _read_body(
    context: CommandContext,
    text: str | None,
    body_json: str | None,
    body_file: str | None,
    attached_files: tuple[str, ...],
) -> Json:
    """Return the body from `text`, `body_json` or `body_file`, of which at most one may be set."""
    source_count = sum(source is not None for source in (text, body_json, body_file))
    if source_count == 0 and attached_files:
        return {"text": ""}
    if source_count != 1:
        message = "the message is given twice" if source_count else "there is nothing to post"
        raise InputError(message, "give one of TEXT, --body and --body-file", kind="usage")
    if body_file is not None:
        return context.read_json(body_file)
    if body_json is not None:
        return _parse_body_option(body_json)
    if not (text and text.strip()):
        raise InputError("the text is empty")
    return {"text": text}


def _parse_body_option(body_json: str) -> Json:
    try:
        return parse_strict_json(body_json, "--body")
    except InputError as error:
        if '"' not in body_json and " is not JSON: " in error.message:
            error.hint = "the shell may have taken the quotes; use --body-file, or plain TEXT"
        raise
