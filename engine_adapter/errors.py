"""What can go wrong with an engine.

EngineError
├── EngineRefused       the request is at fault, and would fail on any replica
├── EngineUnavailable   no engine could be reached
├── EngineFailed        the engine broke off, or sent what cannot be read
└── EngineStalled       the engine went silent
StartupError            something cannot be started as configured

An `EngineError` may be shown to a client, so it never holds an engine's address. A `StartupError`
is one line for the operator.
"""

from typing import Literal, TypeAlias

Fault: TypeAlias = Literal["context", "grammar", "request"]


class EngineError(Exception):
    pass


class EngineRefused(EngineError):
    def __init__(self, message: str, fault: Fault = "request", param: str | None = None) -> None:
        super().__init__(message)
        self.fault = fault
        self.param = param  # the field of `Sampling` at fault, where the engine names one


def not_supported(field: str, engine: str) -> str:
    return f"The engine, {engine}, does not support {field}."


class EngineUnavailable(EngineError):
    pass


class EngineFailed(EngineError):
    pass


class EngineStalled(EngineError):
    pass


class StartupError(Exception):
    pass
