"""No output option can replace or create a file that a node, relay, witness or gate stores."""

import pytest

from support.paths import TEST_DIRECTORY
from vera.directory.identity import Identity
from vera.directory.paths import check_output_path, is_reserved_name
from vera.errors import InputError
from vera_tools.mcp.toolsets.admin import AdminTools


@pytest.fixture
def node_path(tmp_path):
    """The directory of a node other than the one that runs the command."""
    return Identity(tmp_path / "other").path.parent


@pytest.mark.parametrize(
    "name",
    [
        "gate.sqlite",
        "gate.sqlite-wal",
        "state.sqlite-journal",
        "read-key.json",
        ".gitignore",
        "GATE.SQLite",
        "trust.json.",
        "log.jsonl::$DATA",
        "council.lock",
        "served/1.v1",
        "evidence/new.json",
        "relay/checkpoint",
        "witness",
        "absent/../gate.sqlite",
    ],
)
def test_reserved_path_is_refused(node_path, name):
    with pytest.raises(InputError, match="reserved"):
        check_output_path(node_path / name)


@pytest.mark.parametrize(
    "name", ["history.jsonl", "exchange/log.jsonl", "uv.lock", "../gate.sqlite", "../relay/a"]
)
def test_other_path_is_allowed(node_path, name):
    check_output_path(node_path / name)


def test_identity_file_is_refused_anywhere(tmp_path):
    with pytest.raises(InputError, match="reserved"):
        check_output_path(tmp_path / "identity.json")


@pytest.mark.parametrize(
    ("target", "suffix"), [("gate.sqlite", ""), (".", "gate.sqlite"), ("served", "1.v1")]
)
def test_symlink_into_node_is_refused(node_path, tmp_path, target, suffix):
    (tmp_path / "link").symlink_to(node_path / target)
    with pytest.raises(InputError, match="reserved"):
        check_output_path(tmp_path / "link" / suffix)


def test_symlink_through_node_is_refused(node_path, tmp_path):
    (node_path / "log.jsonl").symlink_to(tmp_path / "volume")
    (tmp_path / "link").symlink_to("other/log.jsonl")
    with pytest.raises(InputError, match="reserved"):
        check_output_path(tmp_path / "link")


def test_symlink_loop_terminates(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    check_output_path(tmp_path / "loop")


@pytest.mark.slow
def test_every_stored_name_is_reserved(ops, tmp_path):
    ops.approve_proposal(ops.propose({}))
    ops.ana.node_directory.identity.lock_key("correct horse")
    identity_paths = [
        *tmp_path.rglob("identity.json"),
        *TEST_DIRECTORY.glob("formats/**/identity.json"),
    ]
    stored_names = set()
    for identity_path in identity_paths:
        stored_names.update(entry.name for entry in identity_path.parent.iterdir())
    stored_names.discard("facts.json")  # a fixture's expected values
    assert {name for name in stored_names if not is_reserved_name(name)} == set()


def test_export_does_not_replace_gate_database(node_path, vera):
    (node_path / "gate.sqlite").write_text("original")
    vera()("export", "--out", node_path / "gate.sqlite", code=2)
    assert (node_path / "gate.sqlite").read_text() == "original"


def test_export_checks_node_that_it_creates(vera):
    directory = vera().directory
    directory.mkdir()
    vera()("export", "--out", directory / "trust.json", code=2)
    assert not (directory / "trust.json").exists()


@pytest.mark.parametrize(
    ("command_line", "output_name", "reserved_name"),
    [
        ("audit --url {url} --save", ".", "log.jsonl"),
        ("audit --url {url} --evidence", "evidence", "evidence"),
        ("scenario section-15.4 --out", "gate.sqlite", "gate.sqlite"),
        ("attestations --offline --save", "gate.sqlite", "gate.sqlite"),
        ("trust --out", "permits.json", "permits.json"),
    ],
)
def test_output_option_creates_no_reserved_entry(
    node_path, vera, shared_relay, command_line, output_name, reserved_name
):
    arguments = command_line.format(url=shared_relay.url).split()
    error = vera()(*arguments, node_path / output_name, code=2)["error"]
    assert "reserved" in error["message"]
    assert not (node_path / reserved_name).exists()


def test_mcp_export_to_reserved_path_is_refused(node_path, node):
    with pytest.raises(InputError, match="reserved"):
        AdminTools(node(), node_path).export_log("gate.sqlite")


def test_mcp_export_writes_to_exchange_directory(node_path, node):
    AdminTools(node(), node_path / "exchange").export_log("log.jsonl")
    assert (node_path / "exchange/log.jsonl").exists()
