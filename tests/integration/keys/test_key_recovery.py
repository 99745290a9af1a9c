import pytest

from support.cli import InProcessCli
from support.key_changes import get_levels, grant_level, revoke_key
from support.peers import Sender, list_bodies
from support.terminal import Terminal
from vera import Level, Node, Refused
from vera.trust.recovery_code import RecoveryCode


@pytest.mark.slow
@pytest.mark.parametrize("level", [Level.OBSERVER, Level.POSTER, Level.ADMIN])
def test_member_recovers_from_empty_directory(team, recover, level):
    ana, bo = team.add_member("ana"), team.add_member("bo")
    if level is not Level.POSTER:
        grant_level(team.root, ana.key, level)
    code = ana.keys.create_recovery_code()
    grantee = Sender("grantee")
    if level is Level.ADMIN:
        grant_level(ana, grantee.key)

    recovered = recover(code)
    expected = [None, str(level), "poster" if level is Level.ADMIN else None, "admin"]
    for observer in (bo, recovered):
        assert get_levels(observer, ana.key, recovered.key, grantee.key, team.root.key) == expected
    assert recovered.post("hello").published == (level is not Level.OBSERVER)
    assert ana.sync().error.kind == "retired"


@pytest.fixture
def stolen_root(team, steal, reopen):
    """A root with a code, whose thief grants, rotates, grants again and revokes a member."""

    class Theft:
        ana, bo = team.add_member("ana"), team.add_member("bo")
        code = team.root.keys.create_recovery_code()
        team.root.post("genuine")
        thief = steal(team.root)
        first_act = thief.post("forged")
        grant_level(thief, Sender("early").key)
        thief.keys.rotate()
        thief = reopen(thief)
        grant_level(thief, Sender("late").key, Level.ADMIN)
        revoke_key(thief, bo.key)
        thief.post("after the rotation")
        keys = (thief.key, Sender("early").key, Sender("late").key, bo.key)

    return Theft


@pytest.mark.slow
def test_recovery_overrules_thief_rotation_by_default(stolen_root, recover):
    root = recover(stolen_root.code)
    ana = stolen_root.ana
    assert get_levels(ana, root.key, *stolen_root.keys) == ["admin", None, "poster", None, None]
    assert list_bodies(ana.inbox()) == ["genuine", "forged"]
    with pytest.raises(Refused, match="replaced"):
        stolen_root.thief.keys.rotate()
    grant_level(root, stolen_root.bo.key)
    assert stolen_root.bo.post("back").published


@pytest.mark.slow
def test_recovery_undoes_everything_since_theft(stolen_root, recover):
    root = recover(stolen_root.code, stolen_since=stolen_root.first_act.id)
    ana = stolen_root.ana
    assert get_levels(ana, root.key, *stolen_root.keys) == ["admin", None, None, None, "poster"]
    assert list_bodies(ana.inbox()) == ["genuine"]
    assert list_bodies(ana.inbox(held=True)) == ["forged", "after the rotation"]


@pytest.mark.slow
def test_recovery_keeps_confirmed_rotation(stolen_root, recover):
    recover(stolen_root.code, keep_all=True)
    root = recover(stolen_root.code, "second")
    ana = stolen_root.ana
    expected = ["admin", None, "poster", "admin", "revoked"]
    assert get_levels(ana, root.key, *stolen_root.keys) == expected
    assert list_bodies(ana.inbox()) == ["genuine", "forged", "after the rotation"]


@pytest.mark.slow
def test_recovery_in_own_directory_keeps_private_messages(team, steal, reopen):
    ana = team.add_member("ana")
    code = ana.keys.create_recovery_code()
    team.root.post("secret", to=[ana.key])
    steal(ana).keys.rotate()
    ana.keys.recover(ana.keys.plan_recovery(team.relay.url, code))
    assert list_bodies(reopen(ana).inbox()) == ["secret"]


@pytest.mark.slow
def test_only_present_code_replaces_code(team, recover):
    ana = team.add_member("ana")
    code = ana.keys.create_recovery_code()
    with pytest.raises(Refused, match="has a recovery code"):
        ana.keys.create_recovery_code()
    with pytest.raises(Refused, match="not this key's"):
        ana.keys.create_recovery_code(RecoveryCode().format_text())
    new_code = ana.keys.create_recovery_code(code)
    assert ana.post("the key is unchanged").published
    with pytest.raises(Refused, match="no member"):
        recover(code, "old")
    assert get_levels(team.root, recover(new_code).key) == ["poster"]


def test_revoked_member_cannot_recover(team, recover):
    ana = team.add_member("ana")
    code = ana.keys.create_recovery_code()
    revoke_key(team.root, ana.key)
    with pytest.raises(Refused, match="no member"):
        recover(code)


@pytest.mark.slow
def test_wrong_code_or_directory_changes_nothing(team, tmp_path):
    ana, bo = team.add_member("ana"), team.add_member("bo")
    code = InProcessCli(ana.directory)("key", "recovery-code")["recovery_code"]
    assert code.encode() not in b"".join(
        path.read_bytes() for path in ana.directory.glob("*.json*")
    )
    log_before = team.relay.log.read_bytes()
    code_file = tmp_path / "code.txt"
    arguments = ("key", "recover", "--url", team.relay.url, "--code-file", code_file)
    cli = InProcessCli(tmp_path / "empty")
    for text, exit_code, kind in [
        (code[:-1] + ("A" if code[-1] != "A" else "C"), 2, "bad_recovery_code"),
        (RecoveryCode().format_text(), 1, "unknown_recovery_code"),
    ]:
        code_file.write_text(text)
        assert cli(*arguments, code=exit_code)["error"]["kind"] == kind
    assert not cli.directory.exists()

    code_file.write_text(code.lower().replace("-", " ") + "\r\n", encoding="utf-16")
    assert InProcessCli(bo.directory)(*arguments, code=1)["error"]["kind"] == "directory_in_use"
    assert cli(*arguments, "--dry-run")["acts"] == []
    assert team.relay.log.read_bytes() == log_before
    result = cli(*arguments)
    assert (result["agentId"], result["amendments"]) == (cli.key, [])


@pytest.mark.slow
def test_terminal_offers_code_and_asks_about_rotation(team, tmp_path, node):
    link = team.root.members.invite().link.text()
    with Terminal("join", "--dir", tmp_path / "ana", "--url", link) as terminal:
        terminal.expect_output("Create a recovery code")
        terminal.type_line("y")
        code = terminal.expect_output(r"(VERA-\S+)\s+Keep it")[1]
        terminal.process.wait()
    node("ana").keys.rotate()
    node("ana").post("after the rotation")

    with Terminal("key", "recover", "--dir", tmp_path / "new", "--url", team.relay.url) as terminal:
        terminal.expect_output("Recovery code: ")
        terminal.type_line(code)
        terminal.expect_output(r"(?s)rotate to.*Did you sign all")
        terminal.type_line("y")
        terminal.expect_output("Your key is now")
        assert code not in terminal.output
    assert list_bodies(team.root.inbox()) == ["after the rotation"]


@pytest.mark.slow
def test_second_recovery_keeps_permits_from_before_theft(stolen_root, recover):
    recover(stolen_root.code)
    root = recover(stolen_root.code, "second", stolen_since=stolen_root.first_act.id)
    keys = (root.key, stolen_root.ana.key, *stolen_root.keys)
    expected = ["admin", "poster", None, None, None, "poster"]
    assert get_levels(stolen_root.ana, *keys) == expected


@pytest.mark.slow
def test_default_recovery_keeps_revocation_of_other_admins_member(team, tmp_path, reopen):
    ana, bo = team.add_member("ana"), team.add_member("bo")
    grant_level(team.root, ana.key, Level.ADMIN)
    code_file = tmp_path / "code.txt"
    code_file.write_text(ana.keys.create_recovery_code())
    ana.keys.rotate()
    revoke_key(reopen(ana), bo.key)

    cli = InProcessCli(tmp_path / "new")
    arguments = ("key", "recover", "--url", team.relay.url, "--code-file", code_file)
    result = cli(*arguments)
    assert result["still_revoked"] == [bo.key]
    assert get_levels(team.root, bo.key) == ["revoked"]
    [rotation] = result["discarded"]
    assert cli(*arguments, "--stolen-since", rotation["id"])["still_revoked"] == []
    assert get_levels(team.root, bo.key) == ["poster"]


@pytest.mark.slow
def test_tombstones_do_not_end_accepted_history(team, recover):
    ana = team.add_member("ana")
    code = ana.keys.create_recovery_code()
    posts = [ana.post(body) for body in ("first", "erased", "second", "erased tip", "forged")]
    team.root.sync()
    team.root.erase(posts[1].id)
    recover(code, stolen_since=posts[4].id)
    team.root.erase(posts[3].id)
    assert list_bodies(team.root.inbox()) == ["first", "second"]
    assert list_bodies(team.root.inbox(held=True)) == ["forged"]


@pytest.mark.slow
def test_recovery_without_passphrase_publishes_nothing(team, cleanup):
    ana = team.add_member("ana")
    code = ana.keys.create_recovery_code()
    ana.identity.lock_key("a forgotten passphrase")
    locked_node = cleanup.enter_context(Node(ana.directory))
    log_before = team.relay.log.read_bytes()
    with pytest.raises(Refused, match="locked"):
        locked_node.keys.recover(locked_node.keys.plan_recovery(team.relay.url, code))
    assert team.relay.log.read_bytes() == log_before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("has_fork", "expected"), [(False, ["genuine", "unsent"]), (True, ["genuine"])]
)
def test_recovery_keeps_outbox_unless_it_forks(team, steal, has_fork, expected):
    ana = team.add_member("ana")
    code = ana.keys.create_recovery_code()
    ana.post("genuine")
    thief = steal(ana)
    stolen_since = thief.post("forged").id if has_fork else None
    thief.keys.rotate()
    assert not ana.post("unsent").published
    ana.keys.recover(ana.keys.plan_recovery(team.relay.url, code, stolen_since=stolen_since))
    assert team.root.sync().error is None
    assert list_bodies(team.root.inbox()) == expected
