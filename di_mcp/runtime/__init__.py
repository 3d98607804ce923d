"""The private I/O loop, and the ways across to it and back."""

from di_mcp.runtime.deadlines import Deadline, Pause, current_deadline
from di_mcp.runtime.io import Runtime
from di_mcp.runtime.jobs import Job, has_caller
from di_mcp.runtime.tasks import Backoff, LoopLocal, SingleFlight, TaskSet, in_empty_context
from di_mcp.runtime.user_code import call_user, call_user_off_loop, call_user_repeatably
from di_mcp.runtime.waiting import (
    Channel,
    OverdueError,
    blocking,
    iterate_blocking,
    on_io_thread,
    run_blocking,
    within,
)

__all__ = [
    "Backoff",
    "Channel",
    "Deadline",
    "Job",
    "LoopLocal",
    "OverdueError",
    "Pause",
    "Runtime",
    "SingleFlight",
    "TaskSet",
    "blocking",
    "call_user",
    "call_user_off_loop",
    "call_user_repeatably",
    "current_deadline",
    "has_caller",
    "in_empty_context",
    "iterate_blocking",
    "on_io_thread",
    "run_blocking",
    "within",
]
