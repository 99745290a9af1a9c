"""The same exchanges with real servers and clients, directly and through the gate."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.mcp import JS_DIRECTORY, require_nodejs
from support.paths import TEST_DIRECTORY
from support.scripted_gate import ScriptedGate
from support.transcripts import record_transcript

# The Python SDK warns of each method that only the handshake revisions have.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.* as of 2026-07-28")]

PACKAGES = JS_DIRECTORY / "node_modules" / "@modelcontextprotocol"
EVERYTHING_SERVER = ["node", PACKAGES / "server-everything/dist/index.js"]
SDK_SERVER = [sys.executable, "-P", TEST_DIRECTORY / "support" / "sdk_upstream.py"]
OPEN_TOML = """
[policy]
unmatched = "allow"
[resources]
"*" = "allow"
[prompts]
"*" = "allow"
"""
INTERACTIVE_TOML = """
[server_requests]
roots = "allow"
sampling = "allow"
elicitation = "allow"
"""
DOCUMENT = {"uri": "demo://resource/static/document/features.md"}
TEMPLATE = {"type": "ref/resource", "uri": "demo://resource/dynamic/text/{resourceId}"}
PROMPT = {"type": "ref/prompt", "name": "completable-prompt"}


def build_call(name, /, **arguments):
    return "tools/call", {"name": name, "arguments": arguments}


LIST_STEPS = [
    ("tools/list", {}),
    ("prompts/list", {}),
    ("resources/list", {}),
    ("resources/templates/list", {}),
]
EVERYTHING_STEPS = [
    ("ping", {}),
    *LIST_STEPS,
    build_call("echo", message="é\u2028😀\n"),
    build_call("echo", message=5),
    build_call("get-sum", a=0.1, b=0.2),
    build_call("get-tiny-image"),
    build_call("get-annotated-message", messageType="error", includeImage=True),
    build_call("get-resource-links", count=2),
    build_call("get-structured-content", location="Chicago"),
    ("prompts/get", {"name": "args-prompt", "arguments": {"city": "Oslo"}}),
    ("prompts/get", {"name": "absent"}),
    ("resources/read", DOCUMENT),
    ("resources/read", {"uri": "demo://absent"}),
    ("completion/complete", {"ref": PROMPT, "argument": {"name": "department", "value": "E"}}),
    ("completion/complete", {"ref": TEMPLATE, "argument": {"name": "resourceId", "value": "1"}}),
    ("logging/setLevel", {"level": "debug"}),
    ("resources/subscribe", DOCUMENT),
    ("notification", {"method": "notifications/message", "text": "Subscribe"}),
    ("resources/unsubscribe", DOCUMENT),
]
INTERACTIVE_STEPS = [
    build_call("trigger-sampling-request", prompt="hello"),
    build_call("trigger-elicitation-request"),
    build_call("get-roots-list"),
]
SDK_STEPS = [
    *LIST_STEPS,
    build_call("add", a=2, b=3),
    build_call("add", a="x"),
    build_call("locate", region="Tromsø"),
    build_call("count"),
    ("resources/read", {"uri": "note://a"}),
    ("prompts/get", {"name": "review", "arguments": {"code": "x"}}),
]


@pytest.fixture
def gate(shared_ops, tmp_path, cleanup):
    require_nodejs()
    return ScriptedGate(shared_ops, tmp_path, cleanup)


def start_remote_server(cleanup, argv):
    process = cleanup.enter_context(subprocess.Popen(argv, stdout=subprocess.PIPE, text=True))
    cleanup.callback(process.terminate)
    return {"url": process.stdout.readline().strip(), "token": "unused"}


def start_gate(gate, transport, server, *, is_interactive):
    """Return the target at which a client reaches `server` through the gate."""
    gate.write_config(OPEN_TOML + (INTERACTIVE_TOML if is_interactive else ""))
    is_remote = "url" in server
    gate.server_arguments = ["--upstream", server["url"]] if is_remote else ["--", *server["argv"]]
    if transport == "stdio":
        return {"argv": gate.build_command()}
    gate.start_http()
    return {"url": gate.url, "token": gate.sign_token("bot")}


def remove_fields(value, names):
    if isinstance(value, dict):
        return {key: remove_fields(item, names) for key, item in value.items() if key not in names}
    return [remove_fields(item, names) for item in value] if isinstance(value, list) else value


def compare_transcripts(
    gate, client, transport, server, steps, *, is_interactive=False, ignored_fields=()
):
    """Assert that the client sees the same through the gate, and return what it saw."""
    with ThreadPoolExecutor(1) as pool:
        direct_run = pool.submit(
            record_transcript, client, server, steps, is_interactive=is_interactive
        )
        target = start_gate(gate, transport, server, is_interactive=is_interactive)
        actual = record_transcript(client, target, steps, is_interactive=is_interactive)
        expected = direct_run.result()
    # The gate announces a reload as a change of each list, and serves nothing experimental.
    expected_capabilities = expected[0]["capabilities"]
    expected_capabilities.pop("experimental", None)
    for name in expected_capabilities.keys() & {"tools", "prompts", "resources"}:
        expected_capabilities[name]["listChanged"] = True
    for actual_step, expected_step in zip(actual, expected, strict=True):
        assert remove_fields(actual_step, ignored_fields) == remove_fields(
            expected_step, ignored_fields
        )
    return actual


@pytest.mark.parametrize(
    ("client", "transport", "is_interactive"),
    [
        ("python-auto", "stdio", True),
        ("python-auto", "http", False),
        ("typescript-1", "stdio", False),
        ("typescript-1", "http", True),
    ],
)
def test_everything_server_looks_the_same(gate, client, transport, is_interactive):
    steps = EVERYTHING_STEPS + (INTERACTIVE_STEPS if is_interactive else [])
    server = {"argv": EVERYTHING_SERVER}
    transcript = compare_transcripts(
        gate, client, transport, server, steps, is_interactive=is_interactive
    )
    assert ("sampled" in str(transcript)) == is_interactive


def test_remote_everything_server_looks_the_same_with_tasks_and_updates(gate, cleanup):
    server = start_remote_server(cleanup, ["node", JS_DIRECTORY / "everything-http.js"])
    steps = [
        *EVERYTHING_STEPS,
        *INTERACTIVE_STEPS,
        ("resources/subscribe", DOCUMENT),
        # The result of this call has the id of the server's session, so it is not compared.
        ("effect", {"name": "toggle-subscriber-updates", "arguments": {}}),
        ("notification", {"method": "notifications/resources/updated", "text": "features"}),
        ("task", {"name": "simulate-research-query", "arguments": {"topic": "proxies"}}),
    ]
    transcript = compare_transcripts(
        gate, "typescript-1", "stdio", server, steps, is_interactive=True
    )
    assert transcript[-2]["result"] == DOCUMENT
    assert "Research Report" in str(transcript[-1])


@pytest.mark.parametrize(
    ("client", "transport"),
    [
        ("python-auto", "stdio"),
        ("python-legacy", "http"),
        ("typescript-1", "stdio"),
        ("typescript-2", "http"),
    ],
)
def test_filesystem_server_looks_the_same(gate, tmp_path, client, transport):
    root = tmp_path / "files"
    root.mkdir()
    (root / "large.txt").write_text("line\n" * 100_000)
    steps = [
        ("tools/list", {}),
        build_call("read_text_file", path=str(root / "large.txt")),
        build_call("read_text_file", path=str(root / "absent.txt")),
        build_call("create_directory", path=str(root / "new")),
        build_call("directory_tree", path=str(root)),
    ]
    server = {"argv": ["node", PACKAGES / "server-filesystem/dist/index.js", root]}
    # The gate serves this client the stateless revision, in which these fields differ.
    ignored_fields = ("ttlMs", "cacheScope", "execution") if client == "typescript-2" else ()
    transcript = compare_transcripts(
        gate, client, transport, server, steps, ignored_fields=ignored_fields
    )
    assert "large.txt" in str(transcript[-1])


@pytest.mark.parametrize(
    ("client", "transport", "is_remote"),
    [("python-auto", "stdio", False), ("typescript-2", "http", True)],
)
def test_stateless_server_looks_the_same(gate, cleanup, client, transport, is_remote):
    server = {"argv": SDK_SERVER}
    if is_remote:
        server = start_remote_server(cleanup, [*SDK_SERVER, "--http"])
    steps = [*SDK_STEPS, build_call("greet")]
    transcript = compare_transcripts(gate, client, transport, server, steps, is_interactive=True)
    assert "Hello, Ana" in str(transcript[-1])


def test_stateless_server_looks_the_same_to_a_handshake_client(gate):
    # This server offers subscriptions only in the stateless revision, which the gate translates.
    server = {"argv": SDK_SERVER}
    compare_transcripts(
        gate, "typescript-1", "http", server, SDK_STEPS, ignored_fields=["subscribe"]
    )
