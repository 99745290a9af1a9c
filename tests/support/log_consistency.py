"""Checks that the logs of relays and nodes are consistent after a fault."""

import json

from support.peers import send_request
from vera.audit import audit_relays


def fetch_log_lines(relay):
    lines = []
    while page := send_request(relay, f"/log?from={len(lines)}").body.splitlines():
        lines += page
    return lines


def fetch_log_bodies(relay):
    return [json.loads(line)["body"] for line in fetch_log_lines(relay)]


def assert_no_problems(report):
    """A fork or a gap is a finding and not an error, so both lists must be empty."""
    assert report.errors.items == [], report.errors
    assert report.findings.items == [], report.findings


def assert_outbox_drains(node):
    report = node.sync()
    assert report.error is None, report.error
    assert report.relay_results
    for result in report.relay_results:
        assert result.error is None, result.error
        assert result.waiting == 0, result.waiting


def assert_logs_consistent(relay, *nodes):
    for node in nodes:
        assert_outbox_drains(node)
    assert_no_problems(audit_relays(relay.url).report)
    for node in nodes:
        assert_no_problems(node.verify())
