from numapin.control.journal import MOST_ENTRIES, Journal
from numapin.manager.ports import Event, EventKind


def refusal(pod, message="no room"):
    return Event(EventKind.REFUSED, message, "default", pod, f"uid-{pod}", "main")


def test_a_crash_loop_pushes_out_no_other_pod():
    journal = Journal()
    journal.add(refusal("quiet"))
    for attempt in range(2 * MOST_ENTRIES):
        journal.add(refusal("looping", f"attempt {attempt}"))
    assert [(entry.notice.message, entry.times) for entry in journal] == [("no room", 1), ("attempt 1999", 2000)]


def test_the_oldest_entries_go_but_stay_counted():
    journal = Journal()
    for number in range(MOST_ENTRIES + 1):
        journal.add(refusal(str(number)))
    assert [entry.notice.name for entry in journal] == [str(number + 1) for number in range(MOST_ENTRIES)]
    assert journal.counts[EventKind.REFUSED] == MOST_ENTRIES + 1
