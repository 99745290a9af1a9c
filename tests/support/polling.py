import time

from prometheus_client.parser import text_string_to_metric_families

from support.peers import send_request


def read_metric(relay, name, **labels):
    families = text_string_to_metric_families(send_request(relay, "/metrics").body.decode())
    samples = (sample for family in families for sample in family.samples)
    return next(s.value for s in samples if (s.name, s.labels) == (name, labels))


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
