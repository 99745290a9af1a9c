from vera.system.backoff import Backoff


def take_delays(backoff, delay_count):
    return [backoff.get_next_delay() for _ in range(delay_count)]


def test_delay_doubles_from_initial_value():
    assert take_delays(Backoff(initial_seconds=0.5, max_seconds=60), 4) == [0.5, 1, 2, 4]


def test_delay_stops_at_maximum():
    assert take_delays(Backoff(initial_seconds=1, max_seconds=5), 5) == [1, 2, 4, 5, 5]


def test_reset_restarts_from_initial_value():
    backoff = Backoff(initial_seconds=1, max_seconds=5)
    take_delays(backoff, 4)
    backoff.reset_delay()
    assert take_delays(backoff, 2) == [1, 2]
