"""The planning child's entry point. It does one job under caps on time and memory, then exits."""

import json
import os
import pickle
import resource
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path

import planner
from planner import Options, Target
from service.children import lower_limit
from service.errors import ApiError, Unsupported, as_api_error
from service.model_files.files import MODEL, Files, arrange, companions
from service.protocol.metadata import check_datatypes
from service.supervisor.planning_child.sampling import make_continuation, make_sample
from service.supervisor.planning_child.tasks.planning import plan_with_task
from service.task import TASK_FOLDER


def plan(files: Files, scratch: Path, options: Options, folders: Mapping[Target, Path], check: bool) -> None:
    """Write each target's plans and their samples into that target's folder."""
    model = arrange(files, planner.external_files(files[MODEL]), scratch)
    for target, folder in folders.items():
        compiled, task = plan_with_task(model, companions(files), options, target)
        check_datatypes(compiled.plan)
        compiled.save(folder)
        planned = [(model, options, compiled.plan, folder)]
        if task:
            task.save(folder / TASK_FOLDER, folder)
            planned.append((task.model, task.options, task.compiled.plan, folder / TASK_FOLDER))
        decoder = task.decoder if task else None
        del compiled, task  # They hold the weights.
        for path, own_options, model_plan, own_folder in planned if check else ():
            if decoder and path != model:
                make_continuation(decoder, model_plan).save(own_folder)
            else:
                make_sample(path, own_options, model_plan).save(own_folder, model_plan)


_JOBS: dict[str, Callable[..., object]] = {"locate": planner.external_files, "plan": plan}


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def _refusal(error: Exception) -> ApiError:
    if isinstance(error, MemoryError):
        return Unsupported("planning ran out of memory; lower the model's bounds with max, or raise --plan-memory")
    if isinstance(error, ApiError | planner.PlannerError | OSError):
        return as_api_error(error)
    traceback.print_exception(error)
    return Unsupported(f"the planner failed on this model ({type(error).__name__}); the server's log has the details")


def main() -> None:
    answer = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    job, arguments, memory, seconds = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    lower_limit(resource.RLIMIT_DATA, memory)
    lower_limit(resource.RLIMIT_CORE, 0)
    try:
        result = {"result": _JOBS[job](*arguments)}
    except Exception as error:
        refusal = _refusal(error)
        result = {"status": refusal.status, "error": refusal.message}
    with answer:
        json.dump(result, answer)
    os._exit(0)


if __name__ == "__main__":
    main()
