import signal

import pytest


@pytest.fixture
def deadline():
    """Turns a hang into a failure. It counts processor time, which a busy machine does not add to."""
    if not hasattr(signal, "SIGPROF"):
        pytest.skip("needs a timer of processor time")
    before = signal.signal(signal.SIGPROF, lambda *_: pytest.fail("it hangs"))
    yield lambda seconds: signal.setitimer(signal.ITIMER_PROF, seconds)
    signal.setitimer(signal.ITIMER_PROF, 0)
    signal.signal(signal.SIGPROF, before)
