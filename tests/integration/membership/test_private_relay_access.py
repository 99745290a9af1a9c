"""Who can read a private relay."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support.commons_scenario import catch_refusal_kind, grant_level, open_scenario, revoke_key
from support.peers import Sender, forge_envelope, list_bodies, send_request, upload_envelopes
from support.polling import read_metric, wait_until
from vera import Level
from vera.audit import AuditOptions, audit_relays
from vera.directory import node_directory
from vera.sync.client import connection
from vera.system.clock import get_time_ms
from vera.wire import authorization, discovery, keys


@pytest.fixture(scope="module")
def scenario(tmp_path_factory):
    with open_scenario(tmp_path_factory, "--private") as scenario:
        scenario.member = scenario.add_member("member")
        scenario.root.post("hello")
        yield scenario


def sign_read_headers(signer, relay, *, url=None, relay_key=None, clock_offset_ms=0):
    header_value = authorization.sign_request(
        signer, relay_key or relay.key, url or relay.url, "read", get_time_ms() + clock_offset_ms
    )
    return {authorization.HEADER: header_value}


def test_read_requires_valid_member_signature(team):
    relay = team.relay
    member = team.add_member("member")
    member.post("confidential")
    signer = member.node_directory.signer
    for path in ("/log", "/messages", f"/chain?sender={member.key}"):
        response = send_request(relay, path, headers=sign_read_headers(signer, relay))
        assert b"confidential" in response.body
        for headers, expected_status in [
            ({}, 401),
            ({authorization.HEADER: "x y z"}, 401),
            (sign_read_headers(keys.Signer(), relay), 403),
            (sign_read_headers(signer, relay, relay_key=member.key), 401),
            (sign_read_headers(signer, relay, clock_offset_ms=-120_000), 401),
            (sign_read_headers(signer, relay, clock_offset_ms=3_600_000), 401),
        ]:
            assert send_request(relay, path, headers=headers).status == expected_status


@pytest.mark.parametrize("path", [discovery.PATH, "/health", "/metrics"])
def test_public_route_names_no_member(scenario, path):
    body = send_request(scenario.relay, path).body
    assert scenario.member.key[:8].encode() not in body
    assert scenario.root.key[:8].encode() not in body


def test_forged_envelope_does_not_reveal_membership(scenario):
    envelopes = [
        forge_envelope(Sender().sign_message(), **{"from": key})
        for key in (scenario.member.key, Sender("non-member").key)
    ]
    assert upload_envelopes(scenario.relay, envelopes) == ["bad_sig", "bad_sig"]


def test_non_member_cannot_join(scenario, node):
    assert node("non-member").join(scenario.relay.url).error.kind == "not_a_member"


def test_audit_without_member_key_is_refused(scenario):
    assert catch_refusal_kind(audit_relays, scenario.relay.url) == "not_a_member"


def test_audit_with_member_key_passes(scenario):
    options = AuditOptions(get_member_identity=lambda url: scenario.member.node_directory.identity)
    assert audit_relays(scenario.relay.url, options=options).report.ok


def test_observer_has_read_only_access(scenario, node):
    observer = node("observer")
    grant_level(scenario.root, observer.key, Level.OBSERVER)
    assert observer.join(scenario.relay.url).untrusted_root == scenario.root.key
    assert observer.post("hello").sync.error.kind == "not_permitted"


@pytest.mark.parametrize("offset_minutes", [-10, 10])
def test_member_with_skewed_clock_can_read(scenario, monkeypatch, offset_minutes):
    member = scenario.add_member(f"member{offset_minutes}")
    body = f"offset {offset_minutes}"
    scenario.root.post(body)
    for module in (connection, node_directory):
        monkeypatch.setattr(module, "get_time_ms", lambda: get_time_ms() + offset_minutes * 60_000)
    assert list_bodies(member.inbox())[-1] == body


def test_revocation_ends_long_poll(team):
    member = team.add_member("member")
    log_size = send_request(team.relay, "/health").json["messages"]
    headers = sign_read_headers(member.node_directory.signer, team.relay)
    path = f"/log?from={log_size}&wait=30"
    with ThreadPoolExecutor() as executor:
        response_future = executor.submit(send_request, team.relay, path, None, headers)
        wait_until(lambda: read_metric(team.relay, "vera_waiting_readers") == 1)
        revoke_key(team.root, member.key)
        assert response_future.result().status == 403


@pytest.mark.slow
def test_invite_link_uses_public_url(start_relay, node):
    start_relay("--public-url", "https://relay.example")
    assert node("server").members.invite().link.url == "https://relay.example"


def test_signature_is_bound_to_public_url(start_relay, node):
    relay = start_relay("--public-url", "https://relay.example")
    signer = node("server").node_directory.signer
    for url, expected_status in (("https://relay.example", 200), ("https://other.example", 401)):
        headers = sign_read_headers(signer, relay, url=url)
        assert send_request(relay, "/log", headers=headers).status == expected_status
