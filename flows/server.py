"""A Prefect API to run flows against: the user's, or else an embedded server that starts and stops quietly."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.settings import (
    PREFECT_API_URL,
    PREFECT_SERVER_LOGGING_LEVEL,
    get_current_settings,
    temporary_settings,
)

START_SECONDS = 180


@contextmanager
def prefect_api() -> Iterator[None]:
    if get_current_settings().api.url:
        yield
        return
    from prefect.server.api.server import SubprocessASGIServer

    logging.getLogger("prefect.server.api.server").setLevel(logging.WARNING)
    server = SubprocessASGIServer()
    with temporary_settings(set_defaults={PREFECT_SERVER_LOGGING_LEVEL: "CRITICAL"}):
        server.start(timeout=START_SECONDS)
    try:
        with temporary_settings({PREFECT_API_URL: server.api_url}):
            yield
    finally:
        APILogWorker.drain_all()
        EventsWorker.drain_all()
        server.stop()
