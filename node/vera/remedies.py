"""Hints whose wording depends on the interface.

The texts here name no command or flag. They are an error's `hint` in Python and over MCP.
`vera_tools.hints` maps each remedy to the command that applies it.
"""

from enum import StrEnum


class Remedy(StrEnum):
    ACCEPT_RELAY = (
        "the evidence is in {path}; accept {url} only if its operator confirms a restore or"
        " a new key"
    )
    ACCEPT_RELAY_WITH_PROOF = (
        "the proof is in {path}; accept {url} only if its operator confirms a restore or a new key"
    )
    ADD_PROPOSER = 'amend the charter to add proposers = ["{key}"]'
    ASK_HIGHER_ADMIN = (
        "an admin nearer to a root can; each node removes a root from its own trust settings"
    )
    ATTEST_DECISION = "for any other decision, create an attestation"
    ATTACH_FILE = "send it as an attachment"
    CHECK_INVITER = "ask the inviter to check that its key is an admin"
    CHECK_WITNESSES = (
        "the relay's operator can compare its witnesses with those that this node requires"
    )
    CREATE_READ_KEY = "sync once with the passphrase, which creates one"
    FETCH_CHARTER = "check the id; then sync, or import a log that has the charter"
    FREE_QUOTA = "erase messages that have attachments, or ask the operator for a larger quota"
    FINISH_KEY_REPLACEMENT = (
        "repeat the rotation or recovery if it was interrupted; if somebody else replaced the key, "
        "recover it with the recovery code"
    )
    GIVE_EXPORT_FILE = "give a file that a node exported"
    GIVE_FULL_KEY = "give the full key, which its owner can tell you"
    GIVE_PASSPHRASE = "provide the key's passphrase"
    GIVE_RECOVERY_CODE = "only the present code can replace it"
    GIVE_RELAY_KEY = "get the new key from the relay's operator"
    GIVE_TOKEN = "join {url} with its token"
    GIVE_WITNESS_KEY = "a witness prints its key when it starts"
    GRANT_LEVEL = "grant the key a level instead"
    INVITE_AS_ADMIN = "invite from an admin's directory"
    INVITE_THEN_GRANT = "invite the key, then grant it the level admin"
    JOIN_LATER = "join {url} when it is reachable, which sends the message"
    JOIN_RELAY = "join a relay first"
    JOIN_SECOND_RELAY = (
        "use another directory; or join with `also`, which publishes this node's whole history "
        "there"
    )
    LEAVE_RELAY = "leave the relay"
    LIST_ADMINS = "ask an admin"
    LIST_APPLICANTS = "list the applicants"
    CHOOSE_NAME = "choose another name, or first rename or revoke that key"
    RESOLVE_NAME_CONFLICT = "give the full key; an admin can rename one of them"
    WITHDRAW_INVITE = "choose another name, or withdraw the invite {invite}"
    LIST_CAPABILITIES = "list the capabilities"
    LIST_INVITES = "list the invites"
    LIST_MESSAGES = "the inbox shows the ids of messages"
    LIST_PEERS = "a key has 43 characters; list the peers to find it"
    LIST_PROPOSALS = "list the proposals"
    LIST_RELAYS = "the node's status lists the joined relays"
    NAME_COUNCIL = "name one council by its id"
    NAME_RELAY = "give the relay's URL"
    NAME_RULE = "the charter's rules are {rule_names}"
    PUSH_INVITE = "its issuer may need to sync"
    RECOVER_CHAIN = "recover the chain"
    RECOVER_FORK = "recover the chain to sign them again; and use a key in one directory only"
    RECOVER_REFUSED = "recovering the chain signs again the messages that no relay accepted"
    REJOIN_RELAY = "give no URL; or, if the relay has moved, join {url}"
    REMOVE_CREDENTIAL = (
        "remove it, or send it in a private message or a private action; to publish it, call inside"
        " `with vera.allow_credentials():`"
    )
    REPAIR_LOG = "repair the log"
    REPLACE_KEY = "create a new node directory, and ask for an invite"
    REQUEST_GRANT = "ask an admin for a grant, or join with a new directory"
    REQUEST_MEMBERSHIP = "ask an admin of {url} for an invite link, or for a grant to {key}"
    RESTART_APPLICATION = "restart the application"
    RETRACT_MESSAGE = "retract the message by its id"
    REVOKE_KEY = "to remove a member, revoke its key"
    SAVE_SNAPSHOT = "an audit can save one"
    SEAL_OFFLINE = "a newer ballot may be missing; try again when the relay is reachable"
    SHOW_COUNCIL = "list the trusted councils and their state"
    SHOW_GATE_BUNDLE = "get it from the gate's operator"
    SYNC_ALL_RELAYS = "try again when every joined relay is reachable"
    TRUST_COUNCIL = "if the council's creator confirms that id, trust it on this node"
    TRUST_ROOT = "trust the commons' root, which may be this key"
    UPGRADE_RELAY = "upgrade the relay, or provide the key's passphrase"
    USE_NEW_DIRECTORY = "join with a new directory"
    USE_OWN_DIRECTORY = "each agent needs its own directory"
    VERIFY_LOG = "verify the log"
    VOTE_WITH_PASSKEY = "vote in a browser, at {origins}"

    def with_values(self, **values: object) -> RemedyWithValues:
        """Return this remedy with its placeholders filled in."""
        hint = RemedyWithValues(self.value.format(**values))
        hint.remedy = self
        hint.values = values
        return hint


class RemedyWithValues(str):
    """A hint's text, with its `remedy` and `values` so that an interface can reformat it."""

    remedy: Remedy
    values: dict[str, object]
