"""Creating and redeeming invites."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from support.commons_scenario import can_post, catch_refusal_kind
from support.peers import import_envelopes, send_request
from support.servers import InterceptingProxy
from support.terminal import Terminal
from vera import InputError, Level, Misconduct
from vera.trust import permits
from vera.trust.invite_link import InviteLink, parse_invite_link
from vera.wire import keys


def redeem_with_new_key(relay, link):
    redemption = permits.sign_redemption(link.secret, keys.Signer(), link.relay)
    return send_request(relay, "/invite", json.dumps(redemption))


@pytest.mark.slow
def test_relay_at_terminal_prints_single_use_invite(cli, tmp_path):
    with Terminal("relay", "--private", "--port", 0, "--dir", tmp_path / "server") as terminal:
        link = terminal.expect_output(r'vera join --url "(\S+)"')[1]
        terminal.expect_output(r"may read +members\s+may write +posters")
        error = cli("server")("join", "--url", link, code=1)["error"]
        assert error["kind"] == "own_invite"
        assert "--dir" in error["hint"]

        first = cli("first")
        second = cli("second")
        assert first("join", "--url", link)["level"] == "poster"
        assert first("join", "--url", link)["ok"]
        assert second("join", "--url", link, code=1)["error"]["kind"] == "invite_spent"
        relay_url = link.partition("#")[0]
        second("join", "--url", cli("server")("invite", "--url", relay_url)["link"])
        assert first("post", "hello")["published"]
        assert [message["from"] for message in second("inbox")["messages"]] == [first.key]
        assert "invited" in second.run_text("trust").stdout

    invite_secret = link.rpartition(".")[2].encode()
    for path in tmp_path.rglob("*"):
        assert not path.is_file() or invite_secret not in path.read_bytes()


@pytest.mark.slow
def test_relay_without_terminal_creates_no_invite(team):
    assert team.root.members.list_invites() == []
    assert team.relay.log.read_bytes() == b""


@pytest.fixture
def remote_root(start_relay, node):
    """A relay and its root, which is a node in another directory."""
    root = node("root")
    relay = start_relay("--private", "--root", root.key)
    root.join(relay.url)
    return relay, root


def test_admission_is_verified_offline(remote_root, node):
    relay, root = remote_root
    newcomer = node("newcomer")
    assert newcomer.join(root.members.invite().link.text()).invite == "redeemed"
    relay.stop()
    auditor = node("auditor")
    import_envelopes(auditor, reversed(relay.log.read_bytes().splitlines()))
    assert not auditor.trust.get_policy().can_post(newcomer.key)
    auditor.node_directory.trust_root(root.key)
    assert auditor.trust.get_policy().can_post(newcomer.key)


@pytest.mark.slow
def test_relay_key_is_not_admin_under_remote_root(remote_root, node):
    plan_grant = node("server").members.plan_grant
    assert catch_refusal_kind(plan_grant, node("non-member").key, Level.POSTER) == "not_an_admin"


@pytest.mark.slow
def test_relay_remembers_root_after_restart(remote_root, node):
    relay, root = remote_root
    newcomer = node("newcomer")
    newcomer.join(root.members.invite().link.text())
    relay.stop()
    relay.options = [option for option in relay.options if option not in ("--root", root.key)]
    relay.start()
    assert can_post(newcomer)


def test_unusable_invite_is_refused_without_side_effects(team, node):
    members = team.root.members
    expired_link = members.invite(lifetime_ms=1).link
    withdrawn_invite = members.invite()
    valid_link = members.invite().link
    members.apply_change(members.plan_withdrawal(withdrawn_invite.permit.subject[:12]))

    newcomer = node("newcomer")
    for link, expected_kind in [
        (expired_link, "invite_expired"),
        (withdrawn_invite.link, "invite_withdrawn"),
        (replace(valid_link, secret=keys.Signer()), "invite_unknown"),
    ]:
        assert catch_refusal_kind(newcomer.join, link.text()) == expected_kind
    with pytest.raises(Misconduct, match="not the relay"):
        newcomer.join(replace(valid_link, relay=newcomer.key).text())
    with pytest.raises(InputError, match="truncated"):
        newcomer.join(valid_link.text()[:-1])
    assert newcomer.relays.list_relays() == []
    assert newcomer.trust.get_roots() == {newcomer.key}
    assert newcomer.join(valid_link.text()).invite == "redeemed"


@pytest.mark.slow
def test_existing_member_does_not_spend_invite(team, node):
    members = team.root.members
    link = members.invite().link.text()
    assert team.add_member("member").join(link).invite == "unspent"
    assert "open" in [status.state for status in members.list_invites()]
    assert node("newcomer").join(link).invite == "redeemed"


def test_link_is_parsed_after_line_wrapping():
    signer = keys.Signer()
    text = InviteLink("https://relay.example", signer.key, signer.key, keys.Signer()).text()
    assert parse_invite_link(f"<{text[:60]}\n {text[60:]}>").text() == text


def test_invite_without_joined_relay_is_input_error(node):
    with pytest.raises(InputError, match="exactly one relay"):
        node().members.invite()


def test_withdrawal_of_unknown_invite_is_input_error(node):
    with pytest.raises(InputError, match="does not identify one invite"):
        node().members.plan_withdrawal("unknown")


def test_concurrent_redemptions_admit_one_key(team):
    link = team.root.members.invite().link
    with ThreadPoolExecutor(12) as executor:
        futures = [executor.submit(redeem_with_new_key, team.relay, link) for _ in range(12)]
    assert sorted(future.result().status for future in futures) == [201] + [403] * 11


@pytest.mark.slow
def test_invite_stays_spent_after_sigkill(team):
    link = team.root.members.invite().link
    assert redeem_with_new_key(team.relay, link).status == 201
    team.relay.process.kill()
    team.relay.process.wait()
    team.relay.start()
    assert redeem_with_new_key(team.relay, link).json["reason"] == "invite_spent"


@pytest.mark.slow
def test_false_redemption_response_is_detected(start_relay, node, cleanup):
    proxy = cleanup.enter_context(InterceptingProxy(start_relay("--public")))
    link = replace(node("server").members.invite().link, url=proxy.url, secret=keys.Signer())

    def fake_success(request, response):
        if request.route == "/invite":
            response.status = 201
            response.body = b'{"ok":true}'
        return response

    proxy.transform_response = fake_success
    assert node().join(link.text()).error.kind == "not_admitted"
