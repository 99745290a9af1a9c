"""Prometheus metrics. Values are read at scrape time, and no label holds a peer's text."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from vera_relay.cosigner import Witness
from vera_relay.mirror import Mirror
from vera_relay.sequencer import Sequencer
from vera_relay.storage.protocol import LocalLog


class Metrics:
    def __init__(
        self, log: LocalLog, sequencer: Sequencer, witnesses: list[Witness], mirrors: list[Mirror]
    ) -> None:
        self.envelopes_by_outcome: Counter[str] = Counter()
        self.responses_by_status: Counter[int] = Counter()
        self._log = log
        self._sequencer = sequencer
        self._witnesses = witnesses
        self._mirrors = mirrors
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def render_text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        """Yield every metric. `prometheus_client` calls this method by name."""
        sequencer = self._sequencer
        yield GaugeMetricFamily("vera_log_envelopes", "Envelopes in the log", self._log.size)
        yield GaugeMetricFamily("vera_log_bytes", "Length of the log", self._log.length_bytes)
        yield GaugeMetricFamily("vera_waiting_readers", "Readers waiting", sequencer.reader_count)
        yield GaugeMetricFamily("vera_writable", "0 while writes fail", sequencer.is_writable)
        yield CounterMetricFamily(
            "vera_rounds", "Write rounds, each with at most one fsync", sequencer.round_count
        )

        envelopes = CounterMetricFamily("vera_envelopes", "Envelopes received", labels=["outcome"])
        for outcome, count in self.envelopes_by_outcome.items():
            envelopes.add_metric([outcome], count)
        yield envelopes

        responses = CounterMetricFamily("vera_responses", "HTTP responses", labels=["status"])
        for status, count in self.responses_by_status.items():
            responses.add_metric([str(status)], count)
        yield responses

        lag = GaugeMetricFamily("vera_witness_lag", "Lines not yet cosigned", labels=["witness"])
        for witness in self._witnesses:
            cosigned_size = witness.last_cosigned.checkpoint.size if witness.last_cosigned else 0
            lag.add_metric([witness.verifier.name], self._log.size - cosigned_size)
        yield lag

        mirror_ok = GaugeMetricFamily("vera_mirror_ok", "0 while mirroring fails", labels=["url"])
        for mirror in self._mirrors:
            mirror_ok.add_metric([mirror.url], mirror.last_error is None)
        yield mirror_ok
