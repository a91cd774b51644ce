"""Under xdist: the tests of one spec go to one worker, in the order that we sorted them."""

from __future__ import annotations

import os
import sys
from typing import Any

import pytest
from xdist.scheduler import LoadGroupScheduling

from ..pool.devices import visible_gpus
from .state import State, as_usage_error

_MOST_CPU_WORKERS = 4


@as_usage_error()
def auto_workers() -> int:
    """Return the number of workers for `-n auto`: one for each GPU, as more could only wait.

    Without GPUs it is only a few, as each worker keeps a model in memory.
    """
    return len(visible_gpus()) or min(len(os.sched_getaffinity(0)), _MOST_CPU_WORKERS)


def configure(config: pytest.Config) -> None:
    """Make xdist keep each engine's tests in one worker, unless the user chose a `--dist`."""
    state = State.of(config)
    if hasattr(config, "workerinput"):
        # Workers parse the command line again, and so do not see the controller's choice.
        config.option.loadgroup = config.option.loadgroup or state.from_controller.get("grouped")
    elif config.getoption("dist") != "no":
        if config.known_args_namespace.dist == "no" and not config.getoption("distload"):
            config.option.dist = "loadgroup"
        config.option.loadscopereorder = False
        config.pluginmanager.register(sys.modules[__name__])


class _Scheduler(LoadGroupScheduling):
    """xdist's `loadgroup` scheduler, changed to queue less work ahead and not to rerun crashes."""

    def _reschedule(self, node: Any) -> None:
        """Send a worker another group of tests only once it has fewer than two tests left.

        A worker must know its next test. Any more would queue behind it while other workers idle.
        """
        if not self.workqueue or self._pending_of(self.assigned_work[node]) < 2:
            super()._reschedule(node)

    def remove_node(self, node: Any) -> str | None:
        """Remove a worker, and return the id of the test that it died in, or None if it was idle.

        That test counts as done. Stock xdist runs it again, until it gives up on the remaining
        tests.
        """
        units = self.assigned_work[node].values()
        pending = [(unit, test) for unit in units for test, done in unit.items() if not done]
        if not pending:
            return super().remove_node(node)
        unit, crashed = pending[0]
        unit[crashed] = True
        super().remove_node(node)
        # xdist adds "@GROUP" to the id of a test that has a group.
        return crashed if self._split_scope(crashed) == crashed else crashed.rpartition("@")[0]


def pytest_configure_node(node: Any) -> None:
    """Send a new xdist worker what it must share with the controller, such as the run's id."""
    state = State.of(node.config)
    node.workerinput["trtllm"] = {
        "run": state.run,
        "pid": os.getpid() if node.gateway.spec.popen else None,
        "grouped": node.config.getoption("dist") == "loadgroup",
        "durations": state.durations,
    }


@pytest.hookimpl(tryfirst=True)
def pytest_xdist_make_scheduler(config: pytest.Config, log: Any) -> Any:
    """Return our scheduler under `--dist loadgroup`, and otherwise None for xdist's own."""
    return _Scheduler(config, log) if config.getoption("dist") == "loadgroup" else None
