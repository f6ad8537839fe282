"""How far a conversion has come, and how long the rest will take."""

import time


class Progress:
    """This class only keeps count. The commands subclass it, and show what it holds.

    Work is counted in tokens of a forward pass; a token of a slower pass counts as several.
    """

    def __init__(self) -> None:
        self.title = ""
        self._work_left = self._work_done = self._seconds_spent = self._seconds_fixed = 0.0
        self._trials_expected = 0
        self._last_tick = time.monotonic()

    @property
    def seconds_left(self) -> float | None:
        """Predicted from the rate so far. None until there is one."""
        if not self._work_done:
            return self._seconds_fixed or None
        return self._seconds_fixed + self._work_left * self._seconds_spent / self._work_done

    def expect(self, work: float, trial: float = 0.0) -> None:
        """More work to do. A search also gives the work of one `trial`, and two of those are expected."""
        self._work_left += work + 2 * trial
        self._trials_expected = 2 if trial else self._trials_expected

    def expect_trial(self, work: float) -> None:
        """A trial is about to start. It adds to the work left only if it was not expected."""
        self._work_left += 0 if self._trials_expected else work
        self._trials_expected = max(0, self._trials_expected - 1)

    def expect_only(self, work: float) -> None:
        self._work_left, self._trials_expected = work, 0

    def expect_training(self, seconds: float) -> None:
        """The time still to train for, which does not depend on the rate of work."""
        self._seconds_fixed = max(0.0, seconds)

    def start(self, title: str) -> None:
        self.title, self._last_tick = title, time.monotonic()
        self.show(is_new_stage=True)

    def advance(self, work: float) -> None:
        before, self._last_tick = self._last_tick, time.monotonic()
        self._work_left = max(0.0, self._work_left - work)
        self._work_done += work
        self._seconds_spent += self._last_tick - before
        self.show()

    def trained(self, seconds: float, remark: str) -> None:
        self.expect_training(self._seconds_fixed - seconds)
        self.show(remark=remark)

    def show(self, *, is_new_stage: bool = False, remark: str = "") -> None:
        """Called after each change."""

    def tell(self, message: str) -> None:
        """Show a permanent message, such as the outcome of a trial."""
