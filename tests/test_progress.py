from probekit.progress import Reporter, track_progress


class RecordingReporter(Reporter):
    def __init__(self):
        self.notes, self.counts = [], []

    def note(self, text):
        self.notes.append(text)

    def advance(self, task, done, total, detail=""):
        self.counts.append((done, total))


def test_remaining_time_is_reported_once_and_weighted_by_cost(monkeypatch):
    times = iter([0, 6, 12, 42, 72])
    monkeypatch.setattr("probekit.progress.time.monotonic", lambda: next(times))
    reporter = RecordingReporter()
    items = list(track_progress("abcd", [1, 1, 5, 5], "Caching", reporter))
    monkeypatch.undo()
    assert items == list("abcd")
    assert reporter.notes == ["Caching will take about 60 s more."]
    assert reporter.counts == [(1, 4), (2, 4), (3, 4), (4, 4)]
