"""Records and lists calls without a gate."""

from vera.activity.batches import build_batch_drafts
from vera.policy.config import GateConfig
from vera.policy.model import Allow
from vera.system.clock import get_time_ms


def record_call(node, council_id, tool="shell", decision=None, **arguments):
    config = GateConfig(council_id, {})
    return node.activity.recorder.record_call(config, tool, arguments, decision or Allow(None))


def publish_call(node, council_id, tool="shell", **arguments):
    record_call(node, council_id, tool, **arguments)
    node.activity.publish_spool()


def publish_entry(node, council_id, **fields):
    """Sign a batch with one arbitrary entry. `node` must have published a call before."""
    entry = {"id": str(fields), "ts": get_time_ms(), "tool": "send", "arguments": {}} | fields
    entry.setdefault("policy", "require_approval")
    charter = node.councils.find_council(council_id).charter
    drafts = build_batch_drafts(node.identity.signer, council_id, charter.digest, [entry])
    node.sync_service.publish_drafts(list(drafts))


def list_fields(node, *names, **filters):
    """Return the named fields of each call, oldest first."""
    calls = reversed(node.activity.list_calls(**filters).calls)
    return [tuple(getattr(call, name) for name in names) for call in calls]


def list_problems(report):
    return [(problem.kind, problem.agent, problem.count) for problem in report.problems]
