"""For any record that a peer can sign, its parser returns a result or raises a `VeraError`."""

import json
import zlib
from dataclasses import replace

import pytest
from nacl import bindings

from support.authenticator import ORIGIN, SoftwareAuthenticator
from support.councils import NOW_MS, InMemoryCouncil, sign_record
from support.fuzzing import (
    ParserCase,
    encode_with_surrogates,
    fuzz_parser,
    generate_json_mutations,
    generate_token_mutations,
)
from support.peers import Sender
from vera.activity import batches
from vera.activity.entries import merge_entries
from vera.capability import suspension
from vera.council import passkeys
from vera.council.passkey_registration import verify_registration
from vera.errors import Invalid
from vera.leases import records as lease_records
from vera.trust import erasure, key_records
from vera.wire import attachment, encryption, keys, tombstone
from vera.wire.canonical import encode_canonical, parse_json
from vera.wire.envelope import Draft, verify_envelope
from vera.wire.signed_documents import encode_statement, sign_statement

pytestmark = pytest.mark.slow

SIGNER = Sender().signer
SUCCESSOR = Sender("successor").signer
DIGEST = "1" * 64
CHALLENGE = bytes(range(32))
TARGET = tombstone.Target(bytes(32), SIGNER.key, 7, DIGEST)
ACTIVITY_ENTRIES = [
    {"id": "a", "ts": NOW_MS, "tool": "shell", "arguments": {"n": 1}, "policy": "allow"},
    {"id": "a", "ts": NOW_MS, "outcome": "failed", "proposal": DIGEST},
    {"id": "b", "ts": NOW_MS, "lost": 2},
]
[BATCH_DRAFT] = batches.build_batch_drafts(SIGNER, DIGEST, DIGEST, ACTIVITY_ENTRIES)
[BATCH_KEY_DRAFT] = batches.build_key_drafts(SIGNER, DIGEST, [SUCCESSOR.key])
BATCH_KEY = batches.derive_batch_key(SIGNER, DIGEST)


def parse_document(text):
    """Return what a node can read from an envelope: only JSON that has a canonical form."""
    return parse_json(encode_canonical(parse_json(encode_with_surrogates(text))))


def sign_envelope(draft):
    return verify_envelope(sign_record(Sender(), draft).line)


def require_result(result):
    if result is None:
        raise Invalid("ill_formed", "the parser returned None")


def build_record_case(draft, parse_envelope):
    """Each mutation of the body is signed, so that it passes the check of the envelope."""

    def parse_text(text):
        require_result(parse_envelope(sign_envelope(replace(draft, body=parse_document(text)))))

    return ParserCase(parse_text, json.dumps(draft.body), generate_json_mutations)


def build_document_case(document, parse_value):
    return ParserCase(
        lambda text: parse_value(parse_document(text)),
        json.dumps(document),
        generate_json_mutations,
    )


def build_lease_draft():
    request = lease_records.LeaseRequest(
        SIGNER.key, SIGNER.key, "acquire", "src/**", 60_000, 1, NOW_MS, "0" * 32
    ).sign_with(SIGNER)
    lease = lease_records.Lease("src/**", SIGNER.key, NOW_MS, 1)
    return lease_records.build_record_draft(request, lease, NOW_MS, "0" * 32, ["0" * 32])


def build_key_record():
    tip = key_records.AcceptedTip(SIGNER.key, 3, DIGEST)
    record = key_records.KeyRecord("rotate", SIGNER.key, SIGNER.key, SUCCESSOR.key, None, 0, (tip,))
    return key_records.sign_key_record(record, [SIGNER, SUCCESSOR])


def verify_resigned_key_record(document):
    if type(document) is dict and document.get("sigs") == build_key_record()["sigs"]:
        statement = encode_canonical({name: document[name] for name in document.keys() - {"sigs"}})
        document["sigs"] = {s.key: sign_statement(s, statement) for s in (SIGNER, SUCCESSOR)}
    key_records.verify_key_record(document)


def decrypt_batch_envelope(envelope):
    batch = batches.parse_batch(envelope, envelope.fields)
    return merge_entries(batches.decrypt_batch(batch, BATCH_KEY))


def decrypt_key_envelope(envelope):
    return batches.decrypt_batch_key(batches.parse_key_record(envelope, envelope.fields), SUCCESSOR)


def parse_batch_plaintext(text):
    nonce = bytes(24)
    associated_data = encode_statement("vera/activity/v1", SIGNER.key, DIGEST, DIGEST)
    ciphertext = bindings.crypto_aead_xchacha20poly1305_ietf_encrypt(
        zlib.compress(encode_with_surrogates(text)), associated_data, nonce, BATCH_KEY
    )
    body = BATCH_DRAFT.body | {"box": keys.encode_base64url(nonce + ciphertext)}
    decrypt_batch_envelope(sign_envelope(replace(BATCH_DRAFT, body=body)))


def parse_public_attachments(entries):
    draft = Draft("announce", "files", "body", attachment_members={"attachments": entries})
    for item in attachment.parse_attachments(sign_envelope(draft)):
        json.dumps(item.to_json())


def parse_sealed_attachments(entries):
    members = {"attachments": [{"digest": DIGEST, "size": 50}]}
    body = encryption.encrypt_body("body", SIGNER.key, [SUCCESSOR.key])
    draft = Draft("announce", "files", body, to=[SUCCESSOR.key], attachment_members=members)
    attachment.parse_attachments(sign_envelope(draft), entries)


def parse_tombstone_text(text):
    line = encode_with_surrogates(text)
    parsed = tombstone.parse_tombstone(line)
    require_result(parsed)
    assert tombstone.build_tombstone(parsed.target, parsed.leaf, len(line)).line == line


def build_passkey_cases(algorithm):
    authenticator = SoftwareAuthenticator(algorithm)

    def verify_credential(credential):
        assertion = passkeys.parse_browser_assertion(credential)
        passkeys.verify_assertion(authenticator.passkey, assertion, CHALLENGE)

    def verify_client_data(text):
        content = encode_with_surrogates(text)
        verify_credential(
            authenticator.sign_challenge(CHALLENGE, edit_client_data=lambda _: content)
        )

    def verify_new_credential(credential):
        verify_registration(credential, CHALLENGE, ORIGIN)

    assertion = authenticator.sign_challenge(CHALLENGE)
    client_data = keys.decode_base64url(assertion["response"]["clientDataJSON"]).decode()
    return {
        f"{algorithm} passkey": build_document_case(
            authenticator.passkey.to_json(), passkeys.parse_passkey
        ),
        f"{algorithm} assertion": build_document_case(assertion, verify_credential),
        f"{algorithm} client data": ParserCase(
            verify_client_data, client_data, generate_json_mutations
        ),
        f"{algorithm} registration": build_document_case(
            authenticator.register_credential(CHALLENGE), verify_new_credential
        ),
    }


ATTACHMENT_ENTRY = {"digest": DIGEST, "size": 9, "name": "a.txt"}
SUSPENSION = suspension.build_suspend_statement(DIGEST, InMemoryCouncil().charter, SIGNER.key, "x")
PARSER_CASES = {
    "key record": build_document_case(build_key_record(), verify_resigned_key_record),
    "lease record": build_record_case(build_lease_draft(), lease_records.parse_record),
    "erasure record": build_record_case(
        erasure.build_erasure_draft(TARGET, bytes(32)),
        lambda envelope: erasure.parse_erasure(envelope, 0),
    ),
    "tombstone": ParserCase(
        parse_tombstone_text,
        tombstone.build_tombstone(TARGET, bytes(32), 250).line.decode(),
        generate_token_mutations,
    ),
    "suspension": build_record_case(
        suspension.build_statement_draft(SUSPENSION),
        lambda envelope: suspension.parse_statement_record(envelope, envelope.fields).id,
    ),
    "activity batch": build_record_case(BATCH_DRAFT, decrypt_batch_envelope),
    "activity key": build_record_case(BATCH_KEY_DRAFT, decrypt_key_envelope),
    "activity entries": ParserCase(
        parse_batch_plaintext, json.dumps(ACTIVITY_ENTRIES), generate_json_mutations
    ),
    "public attachments": build_document_case([ATTACHMENT_ENTRY], parse_public_attachments),
    "sealed attachments": build_document_case(
        [ATTACHMENT_ENTRY | {"key": SIGNER.key}], parse_sealed_attachments
    ),
    **build_passkey_cases("ES256"),
    **build_passkey_cases("EdDSA"),
    **build_passkey_cases("RS256"),
}


@pytest.mark.parametrize("case_name", PARSER_CASES)
def test_record_parser_raises_only_vera_errors(case_name):
    assert fuzz_parser(PARSER_CASES[case_name], example_count=40, mutation_step=1)


@pytest.mark.parametrize("algorithm", ["ES256", "EdDSA", "RS256"])
def test_registration_with_mutated_cose_key_raises_only_vera_errors(algorithm):
    authenticator = SoftwareAuthenticator(algorithm)
    valid_key = authenticator.cose_key
    rejection_count = 0
    for label in valid_key:
        for value in (None, 0, -7, 2**70, 1.5, "x", b"", b"\0", bytes(32), bytes(600), [], {}):
            authenticator.cose_key = valid_key | {label: value}
            try:
                verify_registration(authenticator.register_credential(CHALLENGE), CHALLENGE, ORIGIN)
            except Invalid:
                rejection_count += 1
    assert rejection_count
