"""`NodeServices`: opens a node's directory, and builds its services."""

import os
from collections.abc import Mapping
from functools import cached_property
from typing import Self

from vera.directory.identity import PassphraseProvider, decline_passphrase
from vera.directory.node_directory import NodeDirectory, resolve_directory
from vera.log.line_reader import ProgressCallback, ignore_progress
from vera.membership.trust_settings import TrustSettings
from vera.messages.service import MessageService
from vera.sync.service import SyncService
from vera.wire.canonical import Json
lazy from vera.activity.service import ActivityService
lazy from vera.admission.service import AdmissionService
lazy from vera.gate.call_policy import CallBuilder, build_local_call
lazy from vera.gate.capabilities import CapabilityService
lazy from vera.gate.service import Gate
lazy from vera.gate.suspensions import SuspensionService
lazy from vera.gate.timed_approvals import TimedApprovalService
lazy from vera.gate.trail import TrailService
lazy from vera.governance.attestations import AttestationService
lazy from vera.governance.service import CouncilService
lazy from vera.key_changes.service import KeyService
lazy from vera.leases.service import LeaseService
lazy from vera.membership.service import MembershipService
lazy from vera.messages.attachments import AttachmentService
lazy from vera.messages.erasure import ErasureService
lazy from vera.messages.publisher import MessagePublisher
lazy from vera.policy.config import GateConfig


class NodeServices:
    def __init__(
        self,
        directory: str | os.PathLike[str] | None = None,
        *,
        progress: ProgressCallback = ignore_progress,
        passphrase: PassphraseProvider = decline_passphrase,
    ) -> None:
        self.node_directory = NodeDirectory(resolve_directory(directory), passphrase)
        self.node_directory.store.progress = progress
        self.key = self.node_directory.key
        self.directory = self.node_directory.path
        self.identity = self.node_directory.identity
        self.lookup = self.node_directory.lookup
        self.quarantine_path = self.node_directory.quarantine.path
        self.sync_service = SyncService(self.node_directory, progress)
        self.relays = self.sync_service.relays
        self.trust = TrustSettings(self.node_directory)
        self.messages = MessageService(self.node_directory, self.sync_service)
        self._progress = progress

    def close(self) -> None:
        if "activity" in vars(self):
            self.activity.recorder.close()
        self.sync_service.close()
        self.node_directory.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # Services that are imported on first use, so that commands start fast.

    @cached_property
    def activity(self) -> ActivityService:
        return ActivityService(self.node_directory, self.sync_service)

    @cached_property
    def _publisher(self) -> MessagePublisher:
        return MessagePublisher(self.node_directory, self.sync_service, self.messages)

    @cached_property
    def members(self) -> MembershipService:
        return MembershipService(self.node_directory, self.sync_service)

    @cached_property
    def admission(self) -> AdmissionService:
        return AdmissionService(self.node_directory, self.sync_service)

    @cached_property
    def attachments(self) -> AttachmentService:
        return AttachmentService(self.node_directory, self.sync_service, self.messages)

    @cached_property
    def erasures(self) -> ErasureService:
        return ErasureService(self.node_directory, self.sync_service)

    @cached_property
    def councils(self) -> CouncilService:
        return CouncilService(self.node_directory, self.sync_service)

    @cached_property
    def keys(self) -> KeyService:
        return KeyService(self.node_directory, self.sync_service, self.councils)

    @cached_property
    def attestations(self) -> AttestationService:
        return AttestationService(self.node_directory, self.sync_service, self.councils)

    @cached_property
    def capabilities(self) -> CapabilityService:
        return CapabilityService(self.node_directory, self.sync_service, self.councils)

    @cached_property
    def suspensions(self) -> SuspensionService:
        return SuspensionService(self.node_directory, self.sync_service, self.councils)

    @cached_property
    def timed_approvals(self) -> TimedApprovalService:
        return TimedApprovalService(
            self.node_directory, self.sync_service, self.councils, self.capabilities
        )

    @cached_property
    def leases(self) -> LeaseService:
        return LeaseService(self.node_directory, self.sync_service)

    @cached_property
    def trails(self) -> TrailService:
        return TrailService(
            self.node_directory, self.councils, self.capabilities, self.attestations
        )

    def open_gate(
        self,
        config: GateConfig,
        upstream: Mapping[str, Json],
        build_call: CallBuilder | None = None,
    ) -> Gate:
        """Return a gate that signs with this node's key. `upstream` describes what it guards."""
        return Gate(
            self.node_directory,
            self.sync_service,
            self.councils,
            self.capabilities,
            self.suspensions,
            config,
            upstream,
            build_call or build_local_call,
        )
