"""Shares a loop among all who use it: long work goes in turns, and what nobody asked for is slowed down."""

import asyncio
import threading
import time
from collections import OrderedDict, deque
from contextvars import Context

from di_mcp.logs import current_subject
from di_mcp.runtime.waiting import own_mailbox

# Work goes on for this long at a time.
_TURN = 0.001
# After so many turns it goes behind its owner's other work, since it may never end.
_TURNS_IN_A_ROW = 200
# What nobody asked for gets a fifth of the loop, all of it together. So do one owner's long steps.
_PAUSE_FACTOR = 4
_LONGEST_PAUSE = 1.0
# After a step that could not be split, nobody gets a turn for as long again, within these bounds.
_LONG_STEP, _LONGEST_REST = 0.004, 0.1
# A busy loop lets go of the interpreter's lock too briefly for another thread to wake and take it.
_HANDOVER = 0.0001


class _Turns:
    """Lets one waiting task go on in each round of a loop. Tenants, clients and other tasks take turns."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._queues: OrderedDict[object, deque[asyncio.Future[None]]] = OrderedDict()
        self._resting: set[object] = set()
        self._is_running = False
        self._began: tuple[float, float] | None = None

    async def wait(self, *, has_begun: bool) -> None:
        client, tenant = subject = current_subject.get()
        owner = (client or asyncio.current_task()) if tenant is None else (subject.tenant_text,)
        queue = self._queues.setdefault(owner, deque())
        turn = self.loop.create_future()
        # Work that has begun holds memory, so it ends before more of its owner's begins.
        queue.insert(0 if has_begun else len(queue), turn)
        self._run()
        await turn
        self._began = time.perf_counter(), time.thread_time()

    def _run(self) -> None:
        if not self._is_running:
            self._is_running = True
            self.loop.call_soon(self._grant, context=Context())

    def _grant(self) -> None:
        while owner := next((each for each in self._queues if each not in self._resting), None):
            queue = self._queues.pop(owner)
            turn = queue.popleft()
            if queue:
                self._queues[owner] = queue
            if not turn.done():
                turn.set_result(None)
                self.loop.call_soon(self._after_step, owner)
                return
        self._is_running = False

    def _after_step(self, owner: object) -> None:
        began, self._began = self._began, None
        # Waiting for the processor is not the step's doing, and Windows counts a thread's time coarsely.
        took = min(time.perf_counter() - began[0], time.thread_time() - began[1]) if began else 0.0
        if took > _TURN / 2:
            time.sleep(_HANDOVER)
        if took < _LONG_STEP:
            self._grant()
            return
        self._resting.add(owner)
        self.loop.call_later(min(took * _PAUSE_FACTOR, _LONGEST_PAUSE), self._end_rest, owner)
        self.loop.call_later(min(took, _LONGEST_REST), self._grant)

    def _end_rest(self, owner: object) -> None:
        self._resting.remove(owner)
        self._run()


class _ThisLoop(threading.local):
    def __init__(self) -> None:
        self.paused_until: dict[LoopShare, float] = {}
        self.turns: _Turns | None = None


_this_loop = _ThisLoop()


async def take_turn(*, has_begun: bool = False) -> None:
    """Wait before a step that may be long. In a sync call, this only lets other threads run."""
    if (mailbox := own_mailbox()) is None:
        time.sleep(0)  # noqa: ASYNC251
        return
    if _this_loop.turns is None or _this_loop.turns.loop is not mailbox.loop:
        _this_loop.turns = _Turns(mailbox.loop)
    await _this_loop.turns.wait(has_begun=has_begun)


class Steps:
    """Splits work on many items into turns. Work that fits in one turn never waits."""

    __slots__ = ("_turns", "_until")

    def __init__(self) -> None:
        self._turns = 0
        self._until = time.perf_counter() + _TURN

    async def next(self) -> None:
        """Call it before each item."""
        if time.perf_counter() > self._until:
            self._turns += 1
            await take_turn(has_begun=self._turns % _TURNS_IN_A_ROW > 0)
            self._until = time.perf_counter() + _TURN


class LoopShare:
    """Tells a reader of what nobody asked for when to pause. The peer then waits, so nothing is lost."""

    __slots__ = ("_mark", "_since", "_used")

    def __init__(self) -> None:
        self._mark = self._since = self._used = 0.0

    def begin(self) -> None:
        """Reading starts."""
        self._mark = time.perf_counter()

    def end(self) -> None:
        """Reading stops. Its time counts towards a later pause."""
        self._used += time.perf_counter() - self._mark

    def charge(self, seconds: float) -> None:
        self._used += seconds

    def forgive(self) -> None:
        """A reply has come. Those come only as fast as we ask, and may bring a few messages along."""
        self._used = 0.0
        self._mark = self._since = time.perf_counter()

    def owed_pause(self) -> float:
        """After each message. Return how long to stop reading."""
        now = time.perf_counter()
        self._used += now - self._mark
        self._mark = now
        if self._used < _TURN:
            return 0.0
        # The time in which it was quiet counts as pause, so a server that only chats never waits.
        owed = self._used * (1 + _PAUSE_FACTOR) - max(now - self._since, self._used)
        self._used, self._since = 0.0, now
        if owed <= 0:
            return 0.0
        # All who pause get equal parts of the loop. Only its own readers wait for what one of them owes.
        pausing = {share: end for share, end in _this_loop.paused_until.items() if end > now}
        start = pausing.pop(self, now)
        self._since = pausing[self] = start + min(owed, _LONGEST_PAUSE) * (len(pausing) + 1)
        _this_loop.paused_until = pausing
        return self._since - now

    async def pace(self) -> None:
        """Take the pause that is owed, if any."""
        if pause := self.owed_pause():
            await asyncio.sleep(pause)
            self.begin()
