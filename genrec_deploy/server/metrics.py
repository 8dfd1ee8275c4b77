"""The server's Prometheus metrics. docs/serving.md lists them."""

from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from genrec_deploy.server.batching import Batcher
from genrec_deploy.server.models import ModelStore

LATENCY_BUCKETS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.04, 0.08, 0.16, 0.32, 0.64, 1.5, 5, 15)
BATCH_SIZE_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128, 256)


class ServerMetrics:
    """The metrics that the server updates as events happen, in a registry of their own."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.calls = Counter(
            "genrec_deploy_calls", "Prediction calls, by HTTP status.", ["model", "status"], registry=registry
        )
        self.call_seconds = Histogram(
            "genrec_deploy_call_seconds",
            "The duration of the calls that succeeded.",
            ["model"],
            buckets=LATENCY_BUCKETS,
            registry=registry,
        )
        self.batch_size = Histogram(
            "genrec_deploy_batch_size",
            "The requests in each batch.",
            ["model"],
            buckets=BATCH_SIZE_BUCKETS,
            registry=registry,
        )
        self.reloads = Counter(
            "genrec_deploy_reloads", "Attempts to load a changed bundle.", ["model", "outcome"], registry=registry
        )

    def record_reload(self, name: str, outcome: str) -> None:
        """Count one attempt to load a changed bundle."""
        self.reloads.labels(name, outcome).inc()


class StateCollector:
    """Reads the queues and the loaded models at each scrape."""

    def __init__(self, store: ModelStore, batchers: Mapping[str, Batcher]) -> None:
        self.store = store
        self.batchers = batchers

    def collect(self) -> Iterator[Metric]:
        """Yield the current value of each metric."""
        pending = GaugeMetricFamily("genrec_deploy_pending_requests", "Queued and running requests.", labels=["model"])
        for name, batcher in self.batchers.items():
            pending.add_metric([name], batcher.pending_count)
        bundles = GaugeMetricFamily("genrec_deploy_bundle_info", "The served bundles.", labels=["model", "sha256"])
        lookups = CounterMetricFamily(
            "genrec_deploy_prefix_cache_lookups", "Lookups in a ranker's prefix cache.", labels=["model", "outcome"]
        )
        for name, model in self.store.models.items():
            bundles.add_metric([name, model.sha256], 1)
            if cache := getattr(model.predictor, "prefix_cache", None):
                lookups.add_metric([name, "hit"], cache.hit_count)
                lookups.add_metric([name, "miss"], cache.miss_count)
        yield from (pending, bundles, lookups)
