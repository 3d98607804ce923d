"""Growing pauses between failed attempts."""

import random
import time

FIRST_PAUSE = 0.25
LONGEST_PAUSE = 30.0
HEALTHY_LIFETIME = 5.0


class Backoff:
    """The first failure costs no pause. Each further one doubles it, with jitter."""

    def __init__(self) -> None:
        self._failures = 0
        self._until = 0.0

    def fail(self) -> float:
        """Count a failure, and return the pause that follows it."""
        self._failures += 1
        ceiling = min(LONGEST_PAUSE, FIRST_PAUSE * 2.0 ** min(self._failures - 2, 16))
        pause = 0.0 if self._failures == 1 else ceiling * random.uniform(0.5, 1.0)
        self._until = time.monotonic() + pause
        return pause

    def pause_after(self, lifetime: float) -> float:
        """Return the pause before opening again what has ended. What lasted a while is opened at once."""
        if lifetime > HEALTHY_LIFETIME:
            self.reset()
        return self.fail()

    def reset(self) -> None:
        self._failures = 0
        self._until = 0.0

    @property
    def remaining(self) -> float:
        return max(0.0, self._until - time.monotonic())
