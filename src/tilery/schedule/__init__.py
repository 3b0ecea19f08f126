"""Loop transformations, and traces that replay them."""

from tilery.schedule.schedule import Schedule
from tilery.schedule.session import BlockHandle, LoopHandle, Sample, ScheduleError
from tilery.schedule.trace import Step, Trace

__all__ = ["BlockHandle", "LoopHandle", "Sample", "Schedule", "ScheduleError", "Step", "Trace"]
