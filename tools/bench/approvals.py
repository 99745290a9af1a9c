"""The time from a call to its card in Chromium, and from a tap or an assertion to its start."""

import os
import shutil
import time
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import NamedTuple

lazy from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
lazy from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
lazy from playwright.sync_api import Page, sync_playwright

from bench.harness import BenchmarkContext, print_row, run_server
from bench.postgres import find_free_port
from vera import Node
from vera.council.passkeys import Passkey
from vera.gate.service import Gate
from vera.policy.config import GateConfig
from vera.wire.keys import encode_base64url
from vera_tools.local_relay import LocalRelay

CALL_COUNT = 10
_IDLE_SECONDS = 1  # Each call finds the console and the gate idle, as a person's approval does.
_CHARTER = """name = "bench"
proposers = ["{gate}"]
viewers = ["{viewer}"]
[members]
voter = {{ key = "{voter}", domain = "staff" }}
[rules.deploy]
approvals = 1
"""
# The browser and this process read the same wall clock.
_WATCH_SCRIPT = """() => {
    window.cardTime = new Promise((resolve) => {
        const reportTime = () => resolve(Date.now());
        const observer = new MutationObserver(() => requestAnimationFrame(reportTime));
        observer.observe(document.getElementById("waiting"), { childList: true });
    });
}"""
_TAP_SCRIPT = """() => {
    document.querySelector("#waiting button[value=yes]").click();
    return Date.now();
}"""
# `sessionStorage` outlasts the navigation that follows a vote.
_ASSERTION_SCRIPT = """{
    const getAssertion = navigator.credentials.get.bind(navigator.credentials);
    navigator.credentials.get = (options) =>
        getAssertion(options).finally(() => { sessionStorage.assertionTime = Date.now(); });
}"""
_AUTHENTICATOR_OPTIONS = {
    "protocol": "ctap2",
    "transport": "internal",
    "hasResidentKey": True,
    "hasUserVerification": True,
    "isUserVerified": True,
}


class _Durations(NamedTuple):
    """In milliseconds."""

    card: float  # From the call to its card.
    tap: float  # From the tap to the call's start.
    assertion: float  # From the assertion to the call's start. NaN for a vote by key.


def benchmark_approvals(context: BenchmarkContext) -> None:
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    if executable is None:
        print_row("Approval in the console", "not measured: Chromium is not in PATH", "")
        return
    home = context.work_directory / "approvals"
    with (
        LocalRelay(home / "relay", "--open") as relay,
        Node(home / "voter") as voter,
        Node(home / "gate") as gate_node,
        Node(home / "viewer") as viewer,
    ):
        for node in (voter, gate_node, viewer):
            node.join(relay.url)
        charter = _CHARTER.format(gate=gate_node.key, voter=voter.key, viewer=viewer.key)
        council_id = voter.councils.create(charter).council
        gate_node.councils.trust(council_id)
        with (
            gate_node.open_gate(GateConfig(council_id, {"restart": "deploy"}, 60), {}) as gate,
            sync_playwright() as playwright,
        ):
            browser = playwright.chromium.launch(executable_path=executable)
            with run_server("console", "--dir", voter.directory, "--port", 0) as console:
                samples = _time_approvals(browser.new_page(), console["url"], gate)
            _print_durations("From a call to its card in Chromium", [item.card for item in samples])
            durations_ms = [item.tap for item in samples]
            _print_durations("From the tap on Approve to the call's start", durations_ms)

            page = browser.new_page()
            origin = f"http://localhost:{find_free_port()}"
            passkey = _create_virtual_passkey(page, origin)
            amendment = voter.councils.passkeys.propose_passkey(council_id, passkey, "phone")
            voter.vote(amendment.posted.digest, "yes")
            viewer.councils.trust(council_id)
            viewer.sync()
            with run_server("console", "--dir", viewer.directory, "--origin", origin):
                page.add_init_script(_ASSERTION_SCRIPT)
                page.goto(origin)
                with page.expect_navigation():
                    page.get_by_role("button", name="Sign in with a passkey").click()
                samples = _time_approvals(page, origin, gate)
            durations_ms = [item.assertion for item in samples]
            _print_durations("From a passkey's assertion to the call's start", durations_ms)


def _create_virtual_passkey(page: Page, origin: str) -> Passkey:
    """Give `page` an authenticator that holds the returned passkey."""
    key = Ed25519PrivateKey.generate()
    credential_id = os.urandom(16)
    session = page.context.new_cdp_session(page)
    session.send("WebAuthn.enable")
    authenticator = session.send(
        "WebAuthn.addVirtualAuthenticator", {"options": _AUTHENTICATOR_OPTIONS}
    )
    private_key = key.private_bytes(Encoding.DER, PrivateFormat.PKCS8, NoEncryption())
    credential = {
        "credentialId": b64encode(credential_id).decode(),
        "userHandle": b64encode(credential_id).decode(),
        "privateKey": b64encode(private_key).decode(),
        "rpId": "localhost",
        "isResidentCredential": True,
        "signCount": 0,
    }
    session.send("WebAuthn.addCredential", authenticator | {"credential": credential})
    public_key = encode_base64url(key.public_key().public_bytes_raw())
    return Passkey(encode_base64url(credential_id), "EdDSA", public_key, "localhost", origin)


def _print_durations(label: str, durations_ms: list[float]) -> None:
    result = f"{median(durations_ms):.0f} ms median, {max(durations_ms):.0f} ms at most"
    print_row(label, result, "200 ms")


def _time_approvals(page: Page, url: str, gate: Gate) -> list[_Durations]:
    """The first approval loads code, and is not reported."""
    return [_time_approval(page, url, gate, index) for index in range(CALL_COUNT + 1)][1:]


def _time_approval(page: Page, url: str, gate: Gate, index: int) -> _Durations:
    def run_call() -> float:
        with gate.guard_call("restart", {"service": f"api-{index}"}):
            return _get_wall_time_ms()

    page.goto(url)
    page.evaluate(_WATCH_SCRIPT)
    time.sleep(_IDLE_SECONDS)
    with ThreadPoolExecutor(1) as executor:
        call_time_ms = _get_wall_time_ms()
        start_time = executor.submit(run_call)
        card_time_ms = page.evaluate("cardTime")
        time.sleep(_IDLE_SECONDS)
        with page.expect_navigation():
            tap_time_ms = page.evaluate(_TAP_SCRIPT)
        start_time_ms = start_time.result()
    assertion_time_ms = page.evaluate("Number(sessionStorage.assertionTime)")
    return _Durations(
        card_time_ms - call_time_ms, start_time_ms - tap_time_ms, start_time_ms - assertion_time_ms
    )


def _get_wall_time_ms() -> float:
    return time.time() * 1000
