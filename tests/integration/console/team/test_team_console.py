"""`vera console --origin` over HTTP: sign-in, access to each route, voting and limits."""

import json

import pytest

from support.authenticator import ASSERTION_FAULTS, ORIGIN, SoftwareAuthenticator
from support.commons_scenario import revoke_key
from support.team_console import (
    TeamClient,
    ViewedCouncil,
    advance_clock,
    count_server_envelopes,
    open_team_console,
)
from vera import AsyncNode, limits
from vera.council.charter_toml import format_charter_toml
from vera_tools.console import team_server
from vera_tools.console.authentication import SessionStore
from vera_tools.console.monitor import Monitor
from vera_tools.console.routes import Access
from vera_tools.console.team_server import TeamConsole, TeamSettings

NO_USER_VERIFICATION = ASSERTION_FAULTS["no_user_verification"]


@pytest.fixture
def proposal(council, request):
    return council.propose_call(to=f"PRIVATE {request.node.name}")


@pytest.fixture(scope="module")
def routes(scenario):
    node = AsyncNode(scenario.council.server.directory)
    with node.blocking:
        console = TeamConsole(node, None, TeamSettings(ORIGIN, "127.0.0.1", 0))
        assert len(console.create_application().router.routes()) == len(console.list_routes())
        return console.list_routes()


def request_route(client, route, council, proposal):
    path = route.path.replace("{path:.*}", "messages")
    if route.method == "GET":
        return client.get_page(f"{path}?id={proposal}")
    fields = {"proposal": proposal, "vote": "yes", "council": council.id, "origin": ORIGIN}
    return client.post_fields(path, **fields)


class TestRouteTable:
    def test_only_expected_routes_need_no_session(self, routes):
        exempt = {
            route.path for route in routes if route.access not in (Access.SESSION, Access.STATIC)
        }
        assert exempt == {
            "/sign-in",
            "/sign-in-options",
            "/enroll",
            "/enroll-options",
            "/invitation",
            "/registration",
        }

    def test_anonymous_request_reads_nothing(self, scenario, council, routes, visitor, proposal):
        private_values = ["PRIVATE", "phone-owner", "finance", scenario.phone.id, proposal[:16]]
        private_values += [council.id[:16], council.ana.key[:8], council.server.key[:8]]
        for route in routes:
            response = request_route(visitor, route, council, proposal)
            assert (response.status == 200) == (route.access in (Access.STATIC, Access.PUBLIC))
            assert (response.status == 401) == (route.access is Access.SESSION)
            assert not [value for value in private_values if value in response.body], route

    def test_session_alone_signs_nothing(self, council, routes, member, proposal):
        envelope_count = count_server_envelopes(council)
        for route in routes:
            if route.path != "/sign-out":
                assert request_route(member, route, council, proposal).status not in (401, 500)
        for path in ("post", "invite", "change", "attestation", "trail", "revoke-approval"):
            assert member.post_fields(f"/{path}", proposal=proposal, text="x").status == 406
        assert count_server_envelopes(council) == envelope_count

    @pytest.mark.parametrize("header", [{"Host": "other.example"}, {"Origin": "https://x.example"}])
    def test_other_host_or_origin_is_forbidden(self, council, routes, member, header):
        member.headers |= header
        for route in routes:
            method = "GET" if route.method == "GET" else "POST"
            assert member.send_request(method, route.path.replace("{path:.*}", "x")).status == 403

    def test_post_without_origin_is_forbidden(self, member):
        assert member.send_request("POST", "/sign-out", headers={"Origin": None}).status == 403

    def test_owner_pages_are_not_served(self, member):
        for path in ("/messages", "/members", "/health", "/applicants"):
            assert member.get_page(path).status == 404
        assert "Members" not in member.get_page().text


class TestSignIn:
    def test_cookie_is_restricted(self, scenario, visitor):
        cookie = visitor.sign_in(scenario.phone)
        assert cookie.key.startswith("__Host-")
        assert (cookie["secure"], cookie["httponly"], cookie["samesite"]) == (True, True, "Lax")
        assert (cookie["path"], cookie["domain"]) == ("/", "")

    def test_invalid_assertions_get_the_response_of_an_unknown_passkey(self, scenario, visitor):
        unknown = visitor.submit_form("/sign-in", SoftwareAuthenticator())
        assert unknown.status == 401
        for name, fault in ASSERTION_FAULTS.items():
            response = visitor.submit_form("/sign-in", scenario.phone, fault=fault)
            assert (response.status, response.body) == (401, unknown.body), name

    def test_challenge_is_single_use(self, scenario, visitor):
        fields = visitor.sign_form("/sign-in", scenario.phone)
        assert [visitor.post_fields("/sign-in", **fields).status for _ in range(2)] == [200, 401]

    def test_challenge_expires(self, scenario, visitor, monkeypatch):
        fields = visitor.sign_form("/sign-in", scenario.phone)
        advance_clock(monkeypatch, team_server, limits.MAX_SIGN_IN_CHALLENGE_MS)
        assert visitor.post_fields("/sign-in", **fields).status == 401

    def test_challenge_of_another_process_is_refused(self, scenario, council, visitor):
        with open_team_console(council.server) as other_url:
            fields = TeamClient(other_url).sign_form("/sign-in", scenario.phone)
        assert visitor.post_fields("/sign-in", **fields).status == 401

    def test_session_expires(self, member, monkeypatch):
        advance_clock(monkeypatch, team_server, limits.DEFAULT_SESSION_MS - limits.MINUTE_MS)
        assert member.get_page().status == 200
        advance_clock(monkeypatch, team_server, limits.DEFAULT_SESSION_MS)
        assert member.get_page().status == 401

    @pytest.mark.parametrize(
        ("elapsed_ms", "expected_status"), [(0, 200), (limits.DEFAULT_SESSION_MS, 401)]
    )
    def test_long_poll_checks_the_session_after_its_wait(
        self, member, monkeypatch, elapsed_ms, expected_status
    ):
        async def wait_for_change(monitor, revision, timeout_seconds):
            advance_clock(monkeypatch, team_server, elapsed_ms)

        monkeypatch.setattr(Monitor, "wait_for_change", wait_for_change)
        monkeypatch.setattr(Monitor, "increment_revision", lambda monitor: None)
        revision = json.loads(member.get_page("/news").body)["beat"]
        assert member.get_page(f"/news?after={revision}").status == expected_status

    def test_sign_out_invalidates_the_cookie(self, member):
        assert member.post_fields("/sign-out").status == 303
        assert member.get_page().status == 401

    def test_sign_out_after_the_session_has_ended_leads_to_sign_in(self, visitor):
        assert visitor.send_request("POST", "/sign-out", "").headers["Location"] == "/"

    def test_session_ends_when_the_passkey_leaves_the_charter(self, scenario, council, visitor):
        council_id = scenario.other_council_id
        toml = "\n".join(format_charter_toml(council.ana.councils.find_council(council_id).charter))
        visitor.sign_in(council.add_passkey_member("leaver", council_id))
        assert visitor.get_page("/news").status == 200
        amendment = council.ana.councils.propose_amendment(council_id, toml)
        council.pass_amendment(amendment.posted.digest)
        assert visitor.get_page("/news").status == 401

    def test_session_ends_when_the_members_key_is_revoked(self, team):
        council = ViewedCouncil(team.relay, team.add_member)
        phone = council.add_passkey_member("ana")
        with open_team_console(council.server) as listen_url:
            client = TeamClient(listen_url)
            client.sign_in(phone)
            assert client.get_page().status == 200
            revoke_key(team.root, council.ana.key)
            council.server.sync()
            assert client.get_page().status == 401
            assert client.submit_form("/sign-in", phone).status == 401

    def test_oldest_session_ends_at_the_limit(self, scenario):
        store = SessionStore(lifetime_ms=1)
        passkey = scenario.phone.passkey
        tokens = [
            store.create_session(passkey, 0) for _ in range(limits.MAX_SESSIONS_PER_PASSKEY + 1)
        ]
        assert [store.find_passkey(token, 0) for token in tokens[:2]] == [None, passkey]


class TestVoting:
    def test_assertion_approves_the_call(self, scenario, council, member):
        proposal = council.propose_call(to="PRIVATE")
        assert "PRIVATE" in member.get_page().text
        envelope_count = count_server_envelopes(council)
        response = member.submit_form("/vote", scenario.phone, proposal=proposal, vote="yes")
        assert json.loads(response.body) == {"location": f"decision?id={proposal}&notice=voted"}
        assert count_server_envelopes(council) == envelope_count + 1
        assert council.harness.attempt_call(to="PRIVATE") == "ran"

    def test_assertion_without_user_verification_is_not_carried(
        self, scenario, council, member, proposal
    ):
        envelope_count = count_server_envelopes(council)
        fields = {"proposal": proposal, "vote": "yes", "fault": NO_USER_VERIFICATION}
        assert "user verification" in member.submit_form("/vote", scenario.phone, **fields).body
        assert count_server_envelopes(council) == envelope_count

    def test_other_council_is_invisible(self, scenario, council, member):
        service = council.ana.councils
        digest = service.propose_action(scenario.other_council_id, "deploy", "PAYROLL", {}).digest
        council.server.sync()
        for path in (
            "/",
            "/news",
            "/history",
            f"/decision?id={digest}",
            f"/history?id={digest[:9]}",
        ):
            body = member.get_page(path).body
            assert "PAYROLL" not in body and "finance" not in body
        assert digest not in member.get_page("/news").body
        response = member.post_fields("/vote-options", proposal=digest, vote="yes", origin=ORIGIN)
        assert response.status == 400

    def test_other_councils_id_gets_the_response_of_an_unknown_id(self, scenario, council, member):
        service = council.ana.councils
        digest = service.propose_action(scenario.other_council_id, "deploy", "PAYROLL", {}).digest
        council.server.sync()
        for path in ("/decision", "/history"):
            hidden, unknown = (member.get_page(f"{path}?id={item}") for item in (digest, "0" * 64))
            assert hidden.status == unknown.status
            assert hidden.body.replace(digest, "0" * 64) == unknown.body

    def test_other_council_does_not_fill_the_history(
        self, scenario, council, member, proposal, monkeypatch
    ):
        council.ana.councils.propose_action(scenario.other_council_id, "deploy", "PAYROLL", {})
        council.server.sync()
        monkeypatch.setattr(limits, "MAX_HISTORY_SCAN_DECISIONS", 1)
        assert f"row-{proposal}" in member.get_page("/history").body

    def test_same_key_in_other_council_gives_no_access(self, council, visitor):
        """A sign-in proves a passkey, not the node key with which a seat is also listed."""
        passkey_council_id = council.create_council("laptop")
        visitor.sign_in(council.add_passkey_member("ana", passkey_council_id))
        proposal = council.propose_call(to="PRIVATE other council")
        for path in ("/", "/history", f"/decision?id={proposal}"):
            body = visitor.get_page(path).body
            assert "PRIVATE" not in body and council.id not in body


class TestSuspension:
    def test_passkey_suspends_and_resumes(self, scenario, council, member):
        assert member.submit_form("/suspend", scenario.phone, council=council.id).status == 200
        assert council.harness.attempt_call(to="x").kind == "council_suspended"
        assert member.submit_form("/resume", scenario.phone, council=council.id).status == 200
        assert council.harness.attempt_call(to="x").kind == "pending"

    def test_statement_needs_a_valid_assertion(self, scenario, council, member):
        envelope_count = count_server_envelopes(council)
        fields = {"council": council.id, "fault": NO_USER_VERIFICATION}
        form = member.sign_form("/suspend", scenario.phone, **fields)
        assert member.post_fields("/suspend", **form).status == 409
        assert member.post_fields("/suspend", **form | {"credential": "null"}).status == 400
        assert count_server_envelopes(council) == envelope_count

    def test_other_council_is_refused(self, scenario, member):
        fields = {"council": scenario.other_council_id, "origin": ORIGIN}
        assert member.post_fields("/suspend-options", **fields).status == 400


class TestLimits:
    def send_burst(self, client, build_header):
        request_count = 2 * limits.MAX_ANONYMOUS_REQUESTS_PER_SECOND * limits.MAX_BURST_SECONDS
        return {
            client.send_request("POST", "/sign-in-options", headers=build_header(index)).status
            for index in range(request_count)
        }

    def test_address_is_limited_alone(self, scenario, visitor, member):
        def forge_prefix(index):
            return {"X-Forwarded-For": f"198.51.100.{index}, 203.0.113.1"}

        assert self.send_burst(visitor, forge_prefix) == {200, 429}
        assert visitor.post_fields("/sign-in-options").status == 200
        member.headers["X-Forwarded-For"] = "203.0.113.1"
        assert member.get_page().status == 200

    def test_header_from_untrusted_peer_is_ignored(self, council):
        with open_team_console(council.server) as listen_url:
            client = TeamClient(listen_url)
            statuses = self.send_burst(client, lambda index: {"X-Forwarded-For": f"10.0.0.{index}"})
        assert statuses == {200, 429}

    def test_large_body_is_refused(self, visitor):
        padding = "x" * limits.MAX_PASSKEY_REQUEST_BYTES
        assert visitor.post_fields("/sign-in", credential=padding).status == 413

    @pytest.mark.parametrize("path", ["/sign-in", "/enroll", "/registration"])
    def test_malformed_body_is_client_error(self, visitor, path):
        for body in (b"\xff", b"credential=[&nonce=z", b"credential=1&nonce=00", b"[]", b"{}"):
            assert 400 <= visitor.send_request("POST", path, body).status < 500
        for content_type in ("multipart/form-data", "application/x-www-form-urlencoded; charset=x"):
            response = visitor.send_request("POST", path, b"a=1", {"Content-Type": content_type})
            assert 400 <= response.status < 500
