"""Make threads and thread pools inherit the scope. A context variable alone does not reach them.

A thread may outlive the block that started it, and its calls must still be intercepted then. So
each wrapper takes `hold`, which keeps the patches in place, and holds it while the work runs.
"""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from agentic_test.wire import scope

Hold = Callable[[], AbstractContextManager[None]]


def _held_for(job: scope.Job, hold: Hold) -> ExitStack:
    held = ExitStack()
    if job.scope:
        held.enter_context(hold())
    return held


def wrap_thread_start(hold: Hold, start: Callable[..., None]) -> Callable[..., None]:
    """Make a new thread inherit the scope of the code that starts it."""

    def wrapper(thread: threading.Thread, *args: Any, **kwargs: Any) -> None:
        job = scope.Job(scope.to_pass_on(), pooled=False)
        scope.assign(thread, job)
        if not job.scope or thread.ident is not None:
            return start(thread, *args, **kwargs)
        with _held_for(job, hold) as held:
            run, until_done = thread.run, ExitStack()

            def run_and_release() -> None:
                with until_done:
                    vars(thread).pop("run", None)
                    run()

            until_done.push(held.pop_all())
            vars(thread)["run"] = run_and_release
            try:
                start(thread, *args, **kwargs)
            except Exception:
                until_done.close()
                raise

    return wrapper


def wrap_executor_submit(hold: Hold, submit: Callable[..., Any]) -> Callable[..., Any]:
    """Make work in a ThreadPoolExecutor belong to the code that submitted it."""

    def wrapper(pool: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        job = scope.Job(scope.to_pass_on(), pooled=True)
        # The pool's own threads belong to nobody, whoever causes them to start.
        with _held_for(job, hold) as held, scope.using(()):
            future = submit(pool, lambda: job.run(function, *args, **kwargs))
            until_done = held.pop_all()
        future.add_done_callback(lambda _: until_done.close())
        return future

    return wrapper


def wrap_thread_pool_method(method: Callable[..., Any]) -> Callable[..., Any]:
    """The same for a method of multiprocessing's ThreadPool that takes a function first."""

    def wrapper(pool: Any, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        origin = scope.Job(scope.to_pass_on(), pooled=True)

        def work(*args: Any, **kwargs: Any) -> Any:
            return origin.sibling().run(func, *args, **kwargs)

        return method(pool, work if origin.scope else func, *args, **kwargs)

    return wrapper
