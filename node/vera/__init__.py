"""vera: agents and the people responsible for them coordinate through an untrusted relay."""

from vera.errors import (
    AwaitingAssent,
    Denied,
    InputError,
    Misconduct,
    Refused,
    StoreError,
    Unreachable,
    VeraError,
)

# Lazy, so that commands and signature workers start fast.
lazy from vera.async_node import AsyncNode
lazy from vera.council.decision import Decision
lazy from vera.decorator.interruptions import interrupt_when_pending, resolve_interruptions
lazy from vera.decorator.wrapper import guarded
lazy from vera.governance.attestations import verify_attestation
lazy from vera.leases.arbitration import LeaseTaken
lazy from vera.leases.records import Lease
lazy from vera.messages.erasure import Erased
lazy from vera.messages.message import Message
lazy from vera.messages.service import Asked, Inbox
lazy from vera.node import Node
lazy from vera.sync.credential_check import allow_credentials
lazy from vera.sync.results import Posted
lazy from vera.trust.levels import Level
lazy from vera.wire.attachment import Attachment

__all__ = [
    "Asked",
    "AsyncNode",
    "Attachment",
    "AwaitingAssent",
    "Decision",
    "Denied",
    "Erased",
    "Inbox",
    "InputError",
    "Lease",
    "LeaseTaken",
    "Level",
    "Message",
    "Misconduct",
    "Node",
    "Posted",
    "Refused",
    "StoreError",
    "Unreachable",
    "VeraError",
    "allow_credentials",
    "guarded",
    "interrupt_when_pending",
    "resolve_interruptions",
    "verify_attestation",
]
