"""`identity.json`: validation, and locking with a passphrase."""

import json

import pytest

from support.terminal import Terminal
from vera import InputError, StoreError, limits
from vera.directory.identity import Identity
from vera.wire import keys

PASSPHRASE = "correct hörse"
DECOMPOSED_PASSPHRASE = "correct ho\u0308rse"


@pytest.fixture
def identity(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "DEFAULT_ARGON2_BYTES", 8 * limits.KIB)
    return Identity(tmp_path)


def test_short_passphrase_is_rejected(identity):
    with pytest.raises(InputError, match="at least"):
        identity.lock_key("short")


def test_passphrase_is_unicode_normalized(identity, tmp_path):
    identity.lock_key(PASSPHRASE)
    assert Identity(tmp_path, lambda: DECOMPOSED_PASSPHRASE).signer.key == identity.key


@pytest.mark.parametrize("changes", [{"kdf": "other"}, {"passes": 10**12}, {"salt": 1}])
def test_malformed_encryption_parameters_are_rejected(identity, tmp_path, changes):
    identity.lock_key(PASSPHRASE)
    document = json.loads(identity.path.read_text())
    document["locked"] |= changes
    identity.path.write_text(json.dumps(document))
    with pytest.raises(StoreError, match="malformed `locked`"):
        Identity(tmp_path, lambda: PASSPHRASE).load_signer()


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"v": 2}, "format version"),
        ({"agentId": "x"}, "no valid `agentId`"),
        ({"privateKey": None}, "no valid `privateKey`"),
        ({"privateKey": keys.encode_base64url(bytes(32))}, "does not match"),
    ],
)
def test_invalid_identity_field_is_rejected(identity, tmp_path, changes, expected_message):
    identity.path.write_text(json.dumps(json.loads(identity.path.read_text()) | changes))
    with pytest.raises(StoreError, match=expected_message):
        Identity(tmp_path)


@pytest.mark.parametrize("content", ["{", "[]"])
def test_identity_file_must_be_json_object(tmp_path, content):
    (tmp_path / "identity.json").write_text(content)
    with pytest.raises(StoreError) as raised:
        Identity(tmp_path)
    assert raised.value.kind == "bad_identity"


def test_missing_identity_is_not_regenerated_beside_log(tmp_path):
    (tmp_path / "head.json").touch()
    with pytest.raises(StoreError) as raised:
        Identity(tmp_path)
    assert raised.value.kind == "missing_identity"


@pytest.fixture
def passphrase_path(tmp_path):
    path = tmp_path / "passphrase"
    path.write_bytes(f"{PASSPHRASE}\r\n".encode("utf-16"))
    return path


@pytest.fixture
def locked_cli(relay, node, cli, passphrase_path):
    """The `Cli` of a node that has joined `relay` and locked its key."""
    with node("locked") as owner:
        owner.join(relay.url)
    locked_cli = cli("locked")
    identity_path = locked_cli.directory / "identity.json"
    secret_key = json.loads(identity_path.read_text())["privateKey"]
    locked_cli("lock", "--new-passphrase-file", passphrase_path)
    assert secret_key not in identity_path.read_text()
    return locked_cli


@pytest.mark.slow
def test_locked_key_decrypts_only_with_passphrase(relay, node, locked_cli, passphrase_path):
    peer = node("peer")
    peer.join(relay.url)
    peer.post("public text")
    peer.post("private text", to=[locked_cli.key])
    locked_cli("allow", "--agent", peer.key)
    assert [message["unopened"] for message in locked_cli("inbox")["messages"]] == [None, "locked"]
    output = locked_cli.run_text("inbox", "--passphrase-file", passphrase_path).stdout
    assert "private text" in output


@pytest.mark.slow
def test_locked_key_signs_only_with_passphrase(locked_cli, passphrase_path, tmp_path):
    locked_cli("trust", "--root", locked_cli.key)
    grant_arguments = ["grant", "--agent", keys.Signer().key]
    for arguments in (["post", "x"], grant_arguments, ["unlock"], ["lock"]):
        assert locked_cli(*arguments, code=1)["error"]["kind"] == "key_locked"

    wrong_path = tmp_path / "wrong"
    wrong_path.write_text("incorrect horse")
    result = locked_cli("post", "x", "--passphrase-file", wrong_path, code=1)
    assert result["error"]["kind"] == "wrong_passphrase"

    with Terminal("post", "typed at a terminal", "--dir", locked_cli.directory) as terminal:
        terminal.expect_output("Passphrase: ")
        terminal.type_line(DECOMPOSED_PASSPHRASE)
        terminal.expect_output(r"\(seq 1\): published")
        assert "correct" not in terminal.output

    locked_cli("unlock", "--passphrase-file", passphrase_path)
    assert locked_cli("post", "x")["seq"] == 2
