"""What can go wrong with an engine.

EngineError
├── EngineRefused       the request is at fault, and would fail on any replica
├── EngineUnavailable   no engine could be reached
│   └── EngineBusy      the engine is healthy, but its queue is full
├── EngineFailed        the engine broke off, or sent what cannot be read
└── EngineStalled       the engine went silent
StartupError            something cannot be started as configured

An `EngineError` may be shown to a client, so it never holds an engine's address. A `StartupError`
is one line for the operator.
"""

from typing import Literal, TypeAlias

Fault: TypeAlias = Literal["context", "grammar", "request"]


class EngineError(Exception):
    def __init__(self, message: str, *, said: str = "") -> None:
        """`said` is the engine's own error text. A client sees it only if `message` includes it."""
        super().__init__(message)
        self.said = said

    def for_operator(self) -> tuple[str, str]:
        """The gateway's description of the error, and the engine's own text."""
        ours = str(self).removesuffix(f": {self.said}").rstrip(".")
        if (root := self.__cause__) is None:
            return f"{ours}.", self.said
        while root.__cause__ is not None:
            root = root.__cause__
        # Give only the cause's type, since its message may quote the response.
        return f"{ours} ({type(root).__name__}).", self.said


class EngineRefused(EngineError):
    def __init__(
        self, message: str, fault: Fault = "request", param: str | None = None, *, said: str = ""
    ) -> None:
        super().__init__(message, said=said)
        self.fault = fault
        self.param = param  # the field of `Sampling` at fault, where the engine names one


class EngineUnavailable(EngineError):
    pass


class EngineBusy(EngineUnavailable):
    pass


class EngineFailed(EngineError):
    pass


class EngineStalled(EngineError):
    pass


class StartupError(Exception):
    pass


def not_supported(field: str, engine: str) -> str:
    return f"The engine, {engine}, does not support {field}."


def shortened(said: str, length: int) -> str:
    """Cut the middle out of a long error text, whose cause is usually at its start or its end."""
    half = length // 2
    return said if len(said) <= length else f"{said[:half]} [...] {said[-half:]}"
