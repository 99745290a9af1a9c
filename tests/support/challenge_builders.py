"""Deterministic salts and item banks for the challenge tests."""

from hashlib import sha256

from vera.challenge import CONTRADICTED, ENTAILED


def derive_salt(index):
    return sha256(f"test {index}".encode()).digest()


def list_labelled_items(challenge):
    """Return the premise, the hypothesis and the label of each item."""
    pairs = zip(challenge.public["items"], challenge.expected, strict=True)
    return [(item["premise"], item["hypothesis"], label) for item, label in pairs]


def build_bank_document(entailed_count=50, contradicted_count=50):
    labels = [ENTAILED] * entailed_count + [CONTRADICTED] * contradicted_count
    items = [
        {"premise": f"Premise {index:03}.", "hypothesis": f"Claim {index:03}.", "label": label}
        for index, label in enumerate(labels)
    ]
    return {"items": items}
