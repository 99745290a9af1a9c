"""The keys of a scenario's participants. They are generated for one run, and never stored."""

from collections import defaultdict

from vera import limits
from vera.system.clock import get_time_ms
from vera.wire.config_reader import ConfigValue
from vera.wire.envelope import Draft, Envelope, sign_draft
from vera.wire.keys import Signer


class Participants:
    def __init__(self, scenario: ConfigValue) -> None:
        self.signers: defaultdict[str, Signer] = defaultdict(Signer)  # By participant name.
        self.recorder = Signer()  # Signs proposals and attestations.
        self._scenario = scenario
        self._last_envelopes: dict[str, Envelope] = {}  # By sender key.
        self._signature_count = 0

    def reserve_signatures(self, count: int) -> None:
        """Raise `InputError` if `count` more signatures would exceed a scenario's limit."""
        self._signature_count += count
        if self._signature_count > limits.MAX_SCENARIO_SIGNATURES:
            self._scenario.raise_invalid(
                f"it has over {limits.MAX_SCENARIO_SIGNATURES:,} voters, votes and steps"
            )

    def sign_record(self, signer: Signer, draft: Draft) -> Envelope:
        """Sign `draft` as the next envelope in the chain of `signer`."""
        previous = self._last_envelopes.get(signer.key)
        if previous is None:
            envelope = sign_draft(draft, signer, 1, None, get_time_ms())
        else:
            envelope = sign_draft(draft, signer, previous.seq + 1, previous.link, get_time_ms())
        self._last_envelopes[signer.key] = envelope
        return envelope
