"""Which text counts as a leak. Each secret here is generated from a seed, and opens nothing."""

import json
import random
import string
from hashlib import sha256

import pytest

from vera.capability.caller_token import sign_caller_token
from vera.text.leak_scanner import LeakScanner
from vera.text.leaks import find_leaks, mask_leaks
from vera.trust.invite_link import InviteLink
from vera.trust.recovery_code import RecoveryCode
from vera.wire.keys import Signer

SIGNER = Signer(bytes(range(32)))
DIGEST = sha256(b"").hexdigest()


def generate_secret(length, alphabet=string.ascii_letters + string.digits):
    return "".join(random.Random(length).choices(alphabet, k=length))


def scan_stream(content, chunk_bytes=100_000):
    scanner = LeakScanner(SIGNER.key[::-1])
    for offset in range(0, len(content), chunk_bytes):
        if leak := scanner.scan_chunk(content[offset : offset + chunk_bytes], is_last=False):
            return leak
    return scanner.scan_chunk(b"", is_last=True)


def assert_prefilter_passes(text):
    assert scan_stream(f"é\n{text}{' ' * 70_000}".encode()).kind == find_leaks(text)[0].kind


@pytest.mark.parametrize(
    ("template", "secret"),
    [
        ("AKIA{}", generate_secret(16, string.ascii_uppercase)),
        ("export T=ghp_{}", generate_secret(36)),
        ("“AIzaSy{}”", generate_secret(33)),
        ("npm_{}", generate_secret(36)),
        ("\\nxoxb-{}", generate_secret(40)),
        ("eyJhbGciOiJIUzI1NiJ9.{}.c2lnbmF0dXJl", generate_secret(2000)),
        ("amqp://müller:{}@db", "pässwört"),
        ("DEPLOY_TOKEN = '{}'", generate_secret(40)),
        ("DB_PASSWD={}", generate_secret(40)),
        ("Password: {}", generate_secret(40)),
        ("accessToken={}", generate_secret(40)),
        ("sk-{}", generate_secret(48)),
        ("sk-ant-{}", generate_secret(95)),
        ("hf_{}", generate_secret(34, string.ascii_letters)),
        ("-----BEGIN OPENSSH PRIVATE KEY-----\n{}", generate_secret(70)),
        ("+-----BEGIN RSA PRIVATE KEY-----\r\n+Proc-Type: 4,ENCRYPTED\r\n+{}", generate_secret(64)),
        ("-----BEGIN PGP PRIVATE KEY BLOCK-----\n\n{}", generate_secret(64)),
        ("postgres://app:{}@db.example.com/app", "hunter2"),
        ("redis://:{}@[::1]", "p4$$w*rd"),
        ("AWS_SECRET_ACCESS_KEY={}", generate_secret(40)),
        ('{{"client_secret": "{}"}}', DIGEST),
        ("Authorization: Bearer {}", generate_secret(40)),
        ('{{\\"privateKey\\": \\"{}\\"}}', SIGNER.key),
        ('"kdf": "argon2id13",\n"box": "{}"', generate_secret(64)),
        ("https://approvals.example.com/enroll#{}", generate_secret(22)),
        ("http://localhost:8788/{}/", generate_secret(32)),
    ],
)
def test_secret_is_masked(template, secret):
    assert secret not in mask_leaks(template.format(secret))
    assert_prefilter_passes(template.format(secret))


def test_secrets_of_vera_are_leaks():
    link = InviteLink("https://relay.example.com", SIGNER.key, SIGNER.key, SIGNER).text()
    token = sign_caller_token(SIGNER, SIGNER.key, 1_800_000_000_000)
    code = RecoveryCode(bytes(range(20))).format_text()
    kinds = [leak.kind for leak in find_leaks(f"{link} {token} {code}")]
    assert kinds == ["vera invite link", "vera caller token", "vera recovery code"]
    for text in (link, token, code):
        assert_prefilter_passes(text)


@pytest.mark.parametrize("boundary", [60 * 1024, 64 * 1024, 100_000])
def test_stream_is_searched_across_boundaries(boundary):
    token = f"ghp_{generate_secret(36)}"
    for start in (boundary - 20, boundary - 4, boundary):
        assert scan_stream(f"{'\n' * start}{token}".encode()) == ("GitHub token", start + 1)


def test_window_edge_creates_no_leak():
    for start in (56 * 1024, 64 * 1024 - 40):
        text = f"{'a' * start}ghp_{generate_secret(36)} ghp_{generate_secret(36)}example"
        assert scan_stream(text.encode()) is None
    assert scan_stream(f"{' ' * 65_496}ghp_{generate_secret(36)}example".encode()) is None


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_stream_has_own_secret_in_any_encoding(encoding):
    content = f"one\r\n{SIGNER.key[::-1]}{' ' * 70_000}".encode(encoding)
    assert scan_stream(content) == ("this node's private key", 2)


def test_binary_header_is_not_utf16():
    assert scan_stream(b"\0\0\0\x18ftyp\0\0" + f"ghp_{generate_secret(36)}".encode())


@pytest.mark.parametrize(
    "text",
    [
        f"sha256:{DIGEST} {DIGEST[:40]} {DIGEST[:32]} 3f2a91c0-1111-4222-8333-944445555666",
        " ".join(
            (start + generate_secret(90))[:size]
            for start in ("sk-", "hf_", "ghp_", "npm_", "AIza")
            for size in (43, 86)  # a key and a signature
        ),
        json.dumps({"publicKey": SIGNER.key, "token": DIGEST, "next_page_token": SIGNER.key}),
        json.dumps({"box": generate_secret(64)}),
        "AKIAIOSFODNN7EXAMPLE ghp_" + "x" * 36 + " sk-ant-your-api-key-goes-here-12345678",
        "postgres://user:password@db https://u:${PASSWORD}@h amqp://guest:guest@h a://u:%s@h",
        "https://x-access-token:$TOKEN@github.com https://user:****@host ssh://git@host:22/a@b",
        "password = read_password(); secret = settings.OAuth2ClientSecretValue",
        "api_key=defaultApiKeyForProduction password: string; PASSWORD=hunter2",
        'if line == "-----BEGIN PRIVATE KEY-----": pass',
        f"-----BEGIN CERTIFICATE-----\n{generate_secret(64)}",
        f"http://localhost:3000/{DIGEST[:32]}/",
    ],
)
def test_ordinary_text_has_no_leak(text):
    assert find_leaks(text) == []
