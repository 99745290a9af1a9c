"""Names, invites, held senders, long threads, outages and mistyped input in the console."""

import re

import pytest

from support.commons_scenario import revoke_key
from support.console_client import open_console
from support.councils import build_charter_toml
from support.peers import Sender, import_envelopes
from support.polling import wait_until
from vera_tools.console.views import messages

pytestmark = pytest.mark.slow


@pytest.fixture
def console(team):
    with open_console(team.root) as console:
        yield console


@pytest.fixture
def proposal(team):
    charter = build_charter_toml({"me": (team.root.key, "human")}, "[rules.r]\napprovals = 1")
    team.root.councils.create(charter)
    return team.root.propose("Deploy", "go").digest


def test_member_is_named_and_unnamed(team, console):
    key = team.add_member("agent").key
    console.post_form("name", key=key, name="builder")
    assert team.root.lookup.get_name(key) == "builder"
    assert console.post_form("name", key=key, name="two words").status == 400
    console.post_form("name", key=key, name="")
    assert team.root.lookup.get_name(key) is None


@pytest.mark.parametrize("path", ["change", "allow"])
def test_invalid_name_is_refused_before_the_preview(console, path):
    fields = {"key": Sender().key, "change": "poster"}
    expected = {"change": "cannot be a shared name", "allow": "cannot be a name"}[path]
    assert expected in console.post_form(path, **fields, name="two words").text
    assert console.post_form(path, **fields, name="one").get_field_value("preview_digest")


def test_reloading_the_invite_page_creates_no_invite(team, console):
    nonce = console.get_page("members").get_field_value("nonce")
    console.post_form("invite", nonce=nonce)
    console.post_form("invite", nonce=nonce)
    assert len(team.root.members.list_invites()) == 1
    console.post_form("invite", nonce=console.get_page("members").get_field_value("nonce"))
    assert len(team.root.members.list_invites()) == 2


def test_every_held_sender_is_reachable(team, console):
    import_envelopes(team.root, [Sender(f"s{index}").sign_message("a") for index in range(23)])
    assert "skip_held=0" in console.get_page("messages").body
    pages = [console.get_page(f"messages?skip_held={start}").body for start in (0, 20)]
    assert len(set(re.findall(r'id="sender-([\w-]+)"', "".join(pages)))) == 23


def test_dismissed_sender_returns_with_its_next_message(team, console):
    sender = Sender()
    import_envelopes(team.root, [sender.sign_message("a")])
    console.post_form("dismiss", key=sender.key)
    assert "View 1 message" not in console.read_text("messages")
    import_envelopes(team.root, [sender.sign_message("b")])
    assert "View 2 messages" in console.read_text("messages")


def test_revoked_member_is_listed_and_searchable(team, console):
    agent = team.add_member("agent")
    message_id = agent.post({"text": "first needle"}).id
    agent.post({"text": "second haystack"})
    revoke_key(team.root, agent.key)
    assert f'id="revoked-{agent.key}"' in console.get_page("members").body
    assert "View 2 messages" not in console.read_text("messages")
    team.root.messages.update_search_index(60)
    text = console.read_text(f"messages?held={agent.key}&q=needle")
    assert "first needle" in text
    assert "haystack" not in text
    assert "first needle" not in console.read_text("messages?q=needle")
    assert "first needle" in console.read_text(f"message?id={message_id}")


def test_revoked_key_gets_no_grant_hint(team):
    agent = team.add_member("agent")
    revoke_key(team.root, agent.key)
    error = agent.sync().error
    assert "was revoked" in error.message
    assert "grant" not in error.hint


def test_reply_in_a_long_thread_is_shown(team, console, monkeypatch):
    monkeypatch.setattr(messages, "_THREAD_PAGE_SIZE", 2)
    root_id = team.root.post({"text": "question"}).id
    team.root.post({"text": "answer"}, reply_to=root_id)
    response = console.post_form("post", nonce="n", text="latest reply", reply_to=root_id)
    text = console.read_text(response.headers["Location"])
    assert "latest reply" in text
    assert "Earlier messages" in text


def test_search_without_a_word_stays_on_the_page(console):
    assert "contains no word" in console.read_text("messages?q=%3F%3F%3F")


def test_topic_has_no_surrounding_space(team, console):
    console.post_form("post", nonce="n", text="typed", topic="ci ")
    team.root.post({"text": "from a program"}, topic="ci ")
    assert re.findall(r"Topic (.*?) \(all\)", console.read_text("messages")) == ['"ci "', "ci"]


def test_abstention_of_the_only_member_ends_the_proposal(console, proposal):
    console.post_form("vote", proposal=proposal, vote="abstain")
    assert proposal[:8] in console.read_text("history?outcome=refused")


def test_outbox_notice_ends_with_delivery(team, console, proposal):
    team.relay.stop()
    location = console.post_form("vote", proposal=proposal, vote="yes").headers["Location"]
    assert "It is in the outbox" in console.read_text(location)
    team.relay.start()
    wait_until(lambda: "The relay has now accepted it" in console.read_text(location))


def test_attestation_is_downloaded_during_an_outage(team, console, proposal):
    team.relay.stop()
    text = console.post_form("attestation", proposal=proposal).text
    assert "with the stored ballots" in text
    assert "--offline" not in text
    assert '"sig"' in console.post_form("attestation", proposal=proposal, offline="1").body
