"""What /metrics gives. Nothing in it comes from a request's content."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from .scheduling import Scheduler

_SECONDS = (0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.responses = Counter("twinyoke_responses", "Responses, by status", ["status"], registry=registry)
        self.cancelled = Counter("twinyoke_cancelled", "Requests whose client left", registry=registry)
        self.tokens = Counter(
            "twinyoke_tokens", "Tokens: prompt, cached or generated", ["kind"], registry=registry
        )
        self.first_token = Histogram(
            "twinyoke_first_token_seconds",
            "From a request to its first token",
            buckets=_SECONDS,
            registry=registry,
        )

    def watch(self, scheduler: Scheduler) -> None:
        for name, meaning, read in (
            ("running", "Answers that are being computed", lambda: len(scheduler.running)),
            ("waiting", "Answers in the queue", lambda: len(scheduler.waiting)),
            ("cache_bytes", "Memory of all caches", lambda: scheduler.used),
            ("cache_limit_bytes", "The most that they may take", lambda: scheduler.prefixes.memory),
        ):
            Gauge(f"twinyoke_{name}", meaning, registry=self.registry).set_function(read)
