"""The scheduler's metrics. They name no pod and no node."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from numapin.scheduler.extender import Extender

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1)


class Metrics:
    def __init__(self, extender: Extender) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        view = extender.view
        self.requests = Counter(
            "numapin_scheduler_requests", "Calls from kube-scheduler.", ["verb", "result"], registry=registry
        )
        self.seconds = Histogram(
            "numapin_scheduler_request_seconds", "Time to answer a call.", ["verb"], buckets=_SECONDS, registry=registry
        )
        self.unschedulable = Counter(
            "numapin_scheduler_unschedulable", "Attempts in which every node was refused.", registry=registry
        )
        self.late_binds = Counter(
            "numapin_scheduler_late_binds", "Pods booked by a guess, since their bind was late.", registry=registry
        )
        nodes = Gauge("numapin_scheduler_nodes", "Nodes with a NodeResourceTopology.", ["state"], registry=registry)
        nodes.labels("steered").set_function(lambda: len(view.node_names()))
        nodes.labels("unreadable").set_function(lambda: len(view.unreadable_nodes()))
        assumed = Gauge("numapin_scheduler_assumed_pods", "Pods booked and not yet seen bound.", registry=registry)
        assumed.set_function(lambda: len(view.assumed))
        self.watch_ok = Gauge(
            "numapin_scheduler_watch_ok", "Whether a kind of object is being followed.", ["kind"], registry=registry
        )
