"""Setting up a team's console: its viewer, and the enrollment of passkeys through it."""

import json
import socket
from dataclasses import replace

import pytest

from support.authenticator import ASSERTION_FAULTS, ORIGIN, SoftwareAuthenticator
from support.cli import InProcessCli
from support.team_console import (
    advance_clock,
    count_server_envelopes,
)
from vera import limits
from vera.council.passkey_registration import verify_registration
from vera.system.clock import get_time_ms
from vera.wire import keys
from vera_tools.console import enrollment, team_invitations
from vera_tools.console.invitations import Invitation, generate_token, hash_token, sign_invitation

NO_USER_VERIFICATION = ASSERTION_FAULTS["no_user_verification"]


class TestEnrollment:
    @pytest.fixture
    def token(self):
        return generate_token()

    @pytest.fixture
    def invitation(self, council, token):
        expires = get_time_ms() + limits.MAX_ENROLLMENT_MS
        key = council.ana.key
        return Invitation(key, council.id, "bo", "human", ORIGIN, hash_token(token), expires)

    @pytest.fixture
    def poll(self, council, visitor):
        def send_invitation(invitation, signer=council.ana.identity.signer, **changes):
            body = json.dumps(sign_invitation(invitation, signer) | changes)
            return visitor.send_request("POST", "/registration", body)

        return send_invitation

    def test_member_receives_the_registration(self, council, visitor, poll, invitation, token):
        envelope_count = count_server_envelopes(council)
        assert json.loads(poll(invitation).body) == {"registration": None}
        description = json.loads(visitor.post_fields("/invitation", token=token).body)
        assert description == {"council": "ops", "name": "bo", "domain": "human"}
        phone = SoftwareAuthenticator()
        response = visitor.submit_form("/enroll", phone, token=token)
        assert json.loads(response.body) == {"code": phone.passkey.fingerprint}
        registration = json.loads(poll(invitation).body)["registration"]
        assert verify_registration(registration, invitation.challenge, ORIGIN) == phone.passkey
        assert count_server_envelopes(council) == envelope_count

    def test_only_the_seats_own_passkeys_are_excluded(self, scenario, visitor, poll, invitation):
        for name, expected_ids in (("phone-owner", [scenario.phone.passkey.id]), ("bo", [])):
            token = generate_token()
            poll(replace(invitation, name=name, token_digest=hash_token(token)))
            options = json.loads(visitor.post_fields("/enroll-options", token=token).body)[
                "options"
            ]
            assert [item["id"] for item in options["excludeCredentials"]] == expected_ids

    def test_link_is_single_use(self, visitor, poll, invitation, token):
        poll(invitation)
        forms = [visitor.sign_form("/enroll", SoftwareAuthenticator(), token=token) for _ in "ab"]
        assert visitor.post_fields("/enroll", **forms[0]).status == 200
        poll(invitation)
        assert "link_used" in visitor.post_fields("/enroll", **forms[1]).body

    def test_failed_registration_leaves_the_link_open(self, visitor, poll, invitation, token):
        poll(invitation)
        phone = SoftwareAuthenticator()
        response = visitor.submit_form("/enroll", phone, token=token, fault=NO_USER_VERIFICATION)
        assert response.status == 409
        assert visitor.submit_form("/enroll", phone, token=token).status == 200

    def test_link_ends_when_its_member_stops_polling(
        self, visitor, poll, invitation, token, monkeypatch
    ):
        poll(invitation)
        advance_clock(monkeypatch, team_invitations, limits.MAX_ENROLLMENT_POLL_GAP_MS + 1)
        assert "link_expired" in visitor.post_fields("/invitation", token=token).body

    def test_link_expires(self, visitor, poll, invitation, token, monkeypatch):
        poll(invitation)
        advance_clock(monkeypatch, enrollment, limits.MAX_ENROLLMENT_MS)
        assert "link_expired" in visitor.post_fields("/invitation", token=token).body

    def test_invalid_invitation_opens_nothing(self, council, visitor, poll, invitation, token):
        non_member = keys.Signer()
        responses = [
            poll(invitation, name="other"),
            poll(invitation, domain="other"),
            poll(invitation, non_member),
            poll(replace(invitation, issuer=non_member.key), non_member),
            poll(replace(invitation, issuer=council.gate.key), council.gate.identity.signer),
            poll(replace(invitation, council="0" * 64)),
            poll(replace(invitation, origin="https://other.example")),
            poll(replace(invitation, expires=get_time_ms())),
            poll(replace(invitation, expires=get_time_ms() + limits.DAY_MS)),
        ]
        assert {json.loads(response.body)["reason"] for response in responses} == {"bad_invitation"}
        assert "link_expired" in visitor.post_fields("/invitation", token=token).body


class TestCommandLine:
    def test_member_key_is_refused(self, council):
        error = InProcessCli(council.ana.directory)("console", "--origin", ORIGIN, code=1)["error"]
        assert error["kind"] == "not_a_viewer" and "add-viewer" in error["hint"]

    def test_error_for_unlisted_key_explains_viewers(self, council):
        error = InProcessCli(council.gate.directory)("console", "--origin", ORIGIN, code=1)["error"]
        assert f"vera passkey add-viewer -- {council.gate.key}" in error["hint"]

    def test_viewer_is_added_by_amendment(self, scenario, council):
        key, council_id = keys.Signer().key, scenario.other_council_id
        vera = InProcessCli(council.ana.directory)
        arguments = ["passkey", "add-viewer", "--json", "--council", council_id, "--", key]
        result = json.loads(vera.run_text(*arguments).stdout)
        assert not result["passed"]
        council.pass_amendment(result["proposal"])
        assert key in council.ana.councils.find_council(council_id).charter.viewers

    def test_other_listener_on_ipv6_localhost_is_an_error(self, council, cleanup):
        try:
            server = cleanup.enter_context(socket.create_server(("::1", 0), family=socket.AF_INET6))
        except OSError:
            pytest.skip("this machine has no IPv6 loopback address")
        arguments = ["passkey", "enroll", "--council=ops", "--port", server.getsockname()[1]]
        error = InProcessCli(council.ana.directory)(*arguments, code=2)["error"]
        assert error["kind"] == "cannot_listen"

    @pytest.mark.parametrize(
        "arguments",
        [
            "console --origin http://approve.example",
            "console --origin https://192.0.2.1",
            "console --origin https://approve.example/vera",
            "console --origin https://approve.example --session 31d",
            "console --host 127.0.0.1",
            "passkey enroll --council ops --name bo",
            "passkey enroll --council ops --name phone-owner --domain infra --origin " + ORIGIN,
            "passkey enroll --council ops --port 1 --origin " + ORIGIN,
        ],
    )
    def test_invalid_options_are_refused(self, council, arguments):
        InProcessCli(council.ana.directory)(*arguments.split(), code=2)
