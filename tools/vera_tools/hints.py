"""Maps each `Remedy` to a hint that names a command, for the command line and the console."""

from vera.remedies import Remedy, RemedyWithValues

COMMAND_HINTS = {
    Remedy.ACCEPT_RELAY: (
        "evidence: {path}; if its operator confirms a restore or a new key, run `vera accept "
        "--url {url}`"
    ),
    Remedy.ACCEPT_RELAY_WITH_PROOF: (
        "proof for `vera verify-proof`: {path}; if its operator confirms a restore or a new "
        "key, run `vera accept --url {url}`"
    ),
    Remedy.ADD_PROPOSER: 'add proposers = ["{key}"] with `vera council amend`',
    Remedy.ASK_HIGHER_ADMIN: "an admin nearer to a root can; `vera trust --remove` removes a root",
    Remedy.ATTEST_DECISION: "for any other decision, use `vera attest`",
    Remedy.ATTACH_FILE: "save it to a file, and send that with `vera post --attach FILE`",
    Remedy.CHECK_INVITER: "ask the inviter to look at `vera trust`",
    Remedy.CHECK_WITNESSES: (
        "its operator can check the relay's --witness options; `vera trust` lists this node's"
    ),
    Remedy.CREATE_READ_KEY: (
        "run `vera sync` once at a terminal or with --passphrase-file, which creates one"
    ),
    Remedy.FETCH_CHARTER: "check the id; then run `vera sync`, or `vera import`",
    Remedy.FREE_QUOTA: (
        "erase messages that have attachments, or ask the relay's operator to raise "
        "--attachment-quota or --attachment-total-quota"
    ),
    Remedy.FINISH_KEY_REPLACEMENT: (
        "if `vera key rotate` or `vera key recover` was interrupted, run it again; if somebody "
        "else replaced the key, run `vera key recover`"
    ),
    Remedy.GIVE_EXPORT_FILE: "give a file from `vera export`",
    Remedy.GIVE_FULL_KEY: "give the full key, as its owner sees it in `vera id`",
    Remedy.GIVE_PASSPHRASE: "run it at a terminal, or give --passphrase-file",
    Remedy.GIVE_RECOVERY_CODE: "only the present code can replace it: add --code-file FILE",
    Remedy.GIVE_RELAY_KEY: "get the new key from its operator, and add --key KEY",
    Remedy.GIVE_TOKEN: "run `vera join --url {url} --token TOKEN`",
    Remedy.GIVE_WITNESS_KEY: "`vera witness` prints its own",
    Remedy.GRANT_LEVEL: "use `vera grant` instead",
    Remedy.INVITE_AS_ADMIN: "invite from an admin's directory; `vera trust` there shows the root",
    Remedy.INVITE_THEN_GRANT: "invite, then use `vera grant`",
    Remedy.JOIN_LATER: (
        "when it is reachable, run `vera join --url {url}`, which sends the message"
    ),
    Remedy.JOIN_RELAY: "run `vera join --url URL`",
    Remedy.JOIN_SECOND_RELAY: (
        "use another --dir; or add --also to `vera join`, which publishes this node's whole "
        "history there"
    ),
    Remedy.LEAVE_RELAY: "see `vera leave`",
    Remedy.LIST_ADMINS: "`vera trust` shows the admins",
    Remedy.LIST_APPLICANTS: "see `vera admit`",
    Remedy.CHOOSE_NAME: "choose another name, or first `vera rename` or `vera revoke` that key",
    Remedy.RESOLVE_NAME_CONFLICT: "give the full key; an admin can `vera rename` one of them",
    Remedy.WITHDRAW_INVITE: "choose another name, or run `vera invite --withdraw={invite}`",
    Remedy.LIST_CAPABILITIES: "`vera capability list` shows them",
    Remedy.LIST_INVITES: "see `vera invite --list`",
    Remedy.LIST_MESSAGES: "`vera inbox` shows ids",
    Remedy.LIST_PEERS: "a key has 43 characters; see `vera peers`, and `vera allow --name`",
    Remedy.LIST_PROPOSALS: "`vera proposals` lists them",
    Remedy.LIST_RELAYS: "see `vera status`",
    Remedy.NAME_COUNCIL: "`vera council show` lists them; name one by its id, with --council",
    Remedy.NAME_RELAY: "name it with --url; `vera status` lists the joined relays",
    Remedy.NAME_RULE: "it has {rule_names}; to amend, use `vera council amend`",
    Remedy.PUSH_INVITE: "its issuer may need to run `vera push`",
    Remedy.RECOVER_CHAIN: "run `vera recover`",
    Remedy.RECOVER_FORK: (
        "run `vera recover` to sign them again; and use a key in one directory only"
    ),
    Remedy.RECOVER_REFUSED: "`vera recover` signs again the messages that no relay accepted",
    Remedy.REJOIN_RELAY: "omit --url; or, if the relay has moved, run `vera join --url {url}`",
    Remedy.REMOVE_CREDENTIAL: (
        "remove it, or encrypt it with `vera post --to NAME` or `vera propose --private`; to "
        "publish it, add --allow-credentials to the command"
    ),
    Remedy.REPAIR_LOG: "run `vera verify` to see the damage, then `vera repair`",
    Remedy.REPLACE_KEY: "make a new key with --dir, and ask for an invite",
    Remedy.REQUEST_GRANT: "ask for `vera grant`, or join with a new directory",
    Remedy.REQUEST_MEMBERSHIP: (
        "ask an admin for an invite link, or to run `vera grant --agent {key}`; or run `vera "
        "apply --url {url}`"
    ),
    Remedy.RESTART_APPLICATION: "apply again with --restart",
    Remedy.RETRACT_MESSAGE: "use `vera retract ID`",
    Remedy.REVOKE_KEY: "see `vera revoke`",
    Remedy.SAVE_SNAPSHOT: "`vera audit --save` makes one",
    Remedy.SEAL_OFFLINE: "a newer ballot may be missing; to seal what is stored, add --offline",
    Remedy.SHOW_COUNCIL: "see `vera council show`",
    Remedy.SHOW_GATE_BUNDLE: "`vera gate show` prints it",
    Remedy.SYNC_ALL_RELAYS: (
        "this needs a sync with every joined relay; `vera sync` shows which one fails"
    ),
    Remedy.TRUST_COUNCIL: "if its creator confirms that id, run `vera council trust ID`",
    Remedy.TRUST_ROOT: "run `vera trust --root KEY` with the commons' root, which may be this key",
    Remedy.UPGRADE_RELAY: "upgrade the relay, or run this at a terminal or with --passphrase-file",
    Remedy.USE_NEW_DIRECTORY: "join with a new directory: add --dir",
    Remedy.USE_OWN_DIRECTORY: (
        "each agent needs its own directory: add --dir DIRECTORY, or set VERA_DIR"
    ),
    Remedy.VERIFY_LOG: "run `vera verify`",
    Remedy.VOTE_WITH_PASSKEY: "vote in a browser, at {origins}, which `vera console` serves",
}


def format_command_hint(hint: str) -> str:
    """Return the command that applies `hint`, or `hint` itself if it is not a remedy."""
    if isinstance(hint, RemedyWithValues):
        return COMMAND_HINTS[hint.remedy].format(**hint.values)
    if isinstance(hint, Remedy):
        return COMMAND_HINTS[hint]
    return hint
