"""`evidence/`: records of a relay's misconduct. vera never deletes a file from this directory."""

import json
from hashlib import sha256
from pathlib import Path

from vera import limits
from vera.errors import Misconduct
from vera.remedies import Remedy
from vera.system import files
from vera.wire.canonical import Json
lazy from vera.transparency.proofs import PROOF_FORMAT_VERSION


class EvidenceStore:
    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def list_files(self) -> list[Path]:
        return sorted(self.directory.glob("*.json"))

    def save_evidence(self, kind: str, content: str) -> Path | None:
        """Write `content` to a file named after its hash, and return the path.

        Returns None if `kind` already has `limits.MAX_EVIDENCE_FILES` files, so that a relay
        cannot fill the disk.
        """
        data = content.encode()
        path = self.directory / f"{kind}-{sha256(data).hexdigest()[:12]}.json"
        if path.exists():
            return path
        file_count = sum(existing.name.startswith(kind) for existing in self.list_files())
        if file_count >= limits.MAX_EVIDENCE_FILES:
            return None
        files.make_directory(self.directory)
        files.replace_file(path, data)
        return path

    def record_alarm(
        self, kind: str, url: str, message: str, evidence: str | dict[str, Json]
    ) -> Misconduct:
        """Save `evidence`, and return the error that the caller raises.

        A string is a serialized proof. A dict is an observation that others cannot verify.
        """
        if isinstance(evidence, str):
            remedy = Remedy.ACCEPT_RELAY_WITH_PROOF
            content = evidence
        else:
            remedy = Remedy.ACCEPT_RELAY
            record = {
                "v": PROOF_FORMAT_VERSION,
                "kind": "observation",
                "alarm": kind,
                "url": url,
                **evidence,
            }
            content = json.dumps(record, indent=2) + "\n"
        path = self.save_evidence(kind, content) or self.directory
        return Misconduct(f"{url} {message}", remedy.with_values(path=path, url=url), kind=kind)
