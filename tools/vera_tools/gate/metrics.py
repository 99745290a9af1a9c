"""The gate's Prometheus metrics. No label holds a name that a caller or a server chose."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)

DECISIONS = Counter(
    "vera_gate_decisions", "Tool calls, by the policy's decision.", ["decision"], registry=REGISTRY
)
GUARDED_CALLS = Counter(
    "vera_gate_guarded_calls",
    "Calls that needed approval, by how they ended.",
    ["outcome"],
    registry=REGISTRY,
)
CALL_SECONDS = Histogram(
    "vera_gate_allowed_call_seconds", "The duration of allowed calls.", registry=REGISTRY
)
WAITING_CALLS = Gauge("vera_gate_waiting_calls", "Calls that wait for votes.", registry=REGISTRY)
RUNNING_CALLS = Gauge("vera_gate_running_calls", "Approved calls that run.", registry=REGISTRY)
CHANGED_TOOLS = Gauge(
    "vera_gate_changed_tools", "Tools that differ from their pins.", registry=REGISTRY
)
SERVER_UP = Gauge("vera_gate_server_up", "Whether the server is available.", registry=REGISTRY)
RELAY_UP = Gauge("vera_gate_relay_up", "Whether the last sync succeeded.", registry=REGISTRY)
RESTARTS = Counter(
    "vera_gate_server_restarts", "Attempts to restart or reconnect the server.", registry=REGISTRY
)
RELOADS = Counter(
    "vera_gate_reloads", "Reloads of the configuration.", ["result"], registry=REGISTRY
)
REJECTED_REQUESTS = Counter(
    "vera_gate_rejected_requests",
    "HTTP requests without a valid token, or from a foreign origin.",
    ["status"],
    registry=REGISTRY,
)
