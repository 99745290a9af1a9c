"""Builds the components of a running relay, apart from its HTTP layer."""

from vera_relay.access import AccessControl
from vera_relay.blob_mirror import BlobMirror
from vera_relay.blob_service import BlobService
from vera_relay.checkpoint_signer import CheckpointSigner
from vera_relay.cosigner import Cosigner, parse_witness
from vera_relay.eraser import Eraser
from vera_relay.metrics import Metrics
from vera_relay.mirror import Mirror
from vera_relay.rate_limit import RateLimiter
from vera_relay.relay_chain import RelayChain
from vera_relay.sequencer import Sequencer
from vera_relay.settings import RelaySettings
from vera_relay.storage.factory import RelayStorage


class RelayServices:
    def __init__(self, settings: RelaySettings, node_key: str, storage: RelayStorage) -> None:
        log = storage.log
        witnesses = [parse_witness(text) for text in settings.witnesses]
        self.storage = storage
        self.access = AccessControl(node_key, storage)
        self.checkpoint_signer = CheckpointSigner(storage.signer, log.local)
        self.eraser = Eraser(settings.directory / "relay", storage, self.access)
        log.set_refresh_callback(self.eraser.apply_erasures)
        self.sequencer = Sequencer(
            log, self.checkpoint_signer.save_checkpoint, self.eraser.apply_erasures
        )
        self.chain = RelayChain(storage, self.sequencer)
        self.cosigner = Cosigner(self.checkpoint_signer, witnesses)
        self.mirrors = [
            Mirror(url, settings, log, self.access, self.sequencer) for url in settings.mirrors
        ]
        self.blobs = BlobService(storage, settings.attachment_quota)
        self.blob_mirror = BlobMirror(settings, log.local, self.access, self.blobs)
        self.rate_limiters = {
            "address": RateLimiter(settings.address_rate),
            "key": RateLimiter(settings.key_rate),
            "lease": RateLimiter(settings.key_rate),
        }
        self.metrics = Metrics(log.local, self.sequencer, witnesses, self.mirrors)
        # Without a public URL, the server sets this once its port is bound.
        self.base_url = settings.public_url

    def close(self) -> None:
        self.access.trust_cache.save_cache()
        self.checkpoint_signer.save_checkpoint()
