"""Bring the ranks' `logging` records to the caller's handlers."""

import logging
import os
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass
class LoggerSettings:
    """One logger of the caller."""

    level: int
    propagate: bool
    disabled: bool
    handlers: list[int | None]  # the level of each; None for one that drops everything


def logger_settings() -> dict[str, LoggerSettings]:
    """The caller's loggers by name. torch's are left out: it sets them up from the environment, on the ranks too."""
    loggers = {"": logging.root, **logging.root.manager.loggerDict}
    return {
        name: LoggerSettings(
            logger.level,
            logger.propagate,
            logger.disabled,
            [None if type(each) is logging.NullHandler else each.level for each in logger.handlers],
        )
        for name, logger in loggers.items()
        if isinstance(logger, logging.Logger) and name.partition(".")[0] != "torch"
    }


def relay_logs(loggers: dict[str, LoggerSettings], disabled_to: int, send: Callable[..., None]) -> None:
    """In a rank: set the loggers up as the caller's, with a relay in place of their handlers."""
    for name, settings in loggers.items():
        logger = logging.getLogger(name)
        logger.level, logger.propagate, logger.disabled = settings.level, settings.propagate, settings.disabled
        levels = [level for level in settings.handlers if level is not None]
        if levels:
            logger.handlers = [_Relay(name, min(levels), send)]
        else:
            logger.handlers = [logging.NullHandler() for _ in settings.handlers]
    logging.disable(disabled_to)  # which also clears what every logger has cached of its level


def handle_log(name: str, fields: dict[str, Any]) -> None:
    """In the caller: give a record to the handlers of one logger. The rank has propagated it already."""
    record = logging.makeLogRecord(fields)
    origin = logging.getLogger(record.name)
    if origin.filter(record):
        for handler in logging.getLogger(name).handlers:
            if record.levelno >= handler.level:
                handler.handle(record)


class _Relay(logging.Handler):
    def __init__(self, logger: str, level: int, send: Callable[..., None]) -> None:
        super().__init__(level)
        self.logger, self.send, self.pid = logger, send, os.getpid()

    def emit(self, record: logging.LogRecord) -> None:
        if os.getpid() != self.pid:  # a forked loader worker has no connection to the caller
            if logging.lastResort and record.levelno >= logging.lastResort.level:
                logging.lastResort.handle(record)
            return
        try:
            self.format(record)  # which turns its arguments and exception into text
            fields = {"rank": int(os.environ["RANK"]), **vars(record), "msg": record.message}
            fields.update(args=None, exc_info=None)
            self.send("log", self.logger, {key: _sendable(value) for key, value in fields.items()})
        except Exception:
            self.handleError(record)


def _sendable(value: object) -> object:
    try:
        pickle.dumps(value)
    except Exception:
        return repr(value)
    return value
