"""Turns the failures of each pass into problems, and tells each problem once: to its pods, or else to the log."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

from numapin.manager.ports import Event, EventKind
from numapin.policy.workloads import Sandbox
from numapin.text import printable
from numapin.tuning.changes import Changes
from numapin.tuning.driver import Driver, NodeView
from numapin.tuning.problems import Problem, ProblemKind

log = logging.getLogger(__name__)

# These are usual on a healthy node, and there can be hundreds.
_USUAL = (ProblemKind.UNMOVABLE, ProblemKind.PENDING)


class Reports:
    """Of one driver."""

    def __init__(self, driver: Driver, notify: Callable[[Event], None]) -> None:
        self._driver = driver
        self._notify = notify
        self._told: set[tuple[str, str]] = set()
        """Pod uids, or "" for the log, each with a message that still holds."""
        self.problems: list[Problem] = []

    @property
    def has_failures(self) -> bool:
        """Such as another try may mend."""
        return any(problem.kind in (ProblemKind.FAILED, ProblemKind.NOT_RESTORED) for problem in self.problems)

    def update(self, node: NodeView, changes: Changes) -> None:
        found = {key: self._failure(changes, key) for key in changes.failures} | dict(changes.diagnoses)
        self.problems = _merged(filter(None, found.values()))
        pods = {each.sandbox.uid: each.sandbox for each in node.exclusive_containers}
        self._tell(pods | {each.pod.uid: each.pod for each in changes.settings.values() if each.pod})

    def _failure(self, changes: Changes, key: str) -> Problem | None:
        driver, error = self._driver, changes.failures[key]
        if changes.is_restore(key):
            message = f"cannot restore {changes.originals[key].subject}: {getattr(error, 'strerror', None) or error}"
            return Problem(ProblemKind.NOT_RESTORED, driver.name, message)
        setting = changes.settings[key]
        if not setting.target:
            return None
        pods = frozenset([setting.pod.uid] if setting.pod else [])
        return Problem(ProblemKind.FAILED, driver.name, driver.explain(error), pods, by_design=driver.by_design(error))

    def _tell(self, pods: Mapping[str, Sandbox]) -> None:
        earlier, self._told = self._told, set()
        news: dict[str, list[str]] = defaultdict(list)
        for problem in self.problems:
            is_for_pods = not problem.by_design and problem.kind is not ProblemKind.PENDING
            for uid in (is_for_pods and problem.pod_uids & pods.keys()) or [""]:
                self._told.add((uid, problem.message))
                if (uid, problem.message) in earlier:
                    continue
                if uid:
                    news[uid].append(problem.message)
                else:
                    level = logging.INFO if problem.by_design or problem.kind in _USUAL else logging.WARNING
                    log.log(level, problem.message, extra={"driver": problem.driver})
        for uid, (first, *others) in news.items():
            message = f"{first} (and {len(others)} more; see numapin explain)" if others else first
            self._notify(Event(EventKind.COMPROMISE, message, pods[uid].namespace, pods[uid].name, uid))


def _merged(problems: Iterable[Problem]) -> list[Problem]:
    by_message: dict[str, Problem] = {}
    for problem in problems:
        pod_uids = problem.pod_uids | by_message.get(problem.message, problem).pod_uids
        by_message[problem.message] = problem._replace(message=printable(problem.message), pod_uids=pod_uids)
    return list(by_message.values())
