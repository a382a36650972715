import gc

import pytest

from srdw_fast.ops import collector


@pytest.mark.parametrize("enabled", [False, True])
def test_the_collector_is_left_as_it_was_even_after_an_error(enabled):
    @collector.paused()
    def work():
        with collector.paused():
            pass
        raise ValueError(f"enabled: {gc.isenabled()}")

    gc.enable() if enabled else gc.disable()
    try:
        with pytest.raises(ValueError, match="enabled: False"):
            work()
        assert gc.isenabled() == enabled
    finally:
        gc.enable()


def test_a_pause_that_begins_as_another_threads_ends_does_not_leave_it_off(monkeypatch):
    monkeypatch.setattr(gc, "isenabled", lambda: False)  # as it was an instant ago
    with collector.paused():
        pass
    monkeypatch.undo()
    was_on = gc.isenabled()
    gc.enable()
    assert was_on
