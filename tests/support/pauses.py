"""Record the pauses between a client's tries, and cut them short."""

from tokenwire._retries import Attempts

_SECONDS = 0.005


def record_pauses(monkeypatch):
    recorded, pause_after = [], Attempts.pause_after

    def shortened(attempts, error):
        recorded.append(pause_after(attempts, error))
        return _SECONDS

    monkeypatch.setattr(Attempts, "pause_after", shortened)
    return recorded
