import os

import pytest

# Set before any client is imported, so that none of them reports to its maker.
os.environ |= {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
}


@pytest.fixture
def qwen(gateway):
    return gateway("qwen3")


@pytest.fixture
def harmony(gateway):
    return gateway("harmony")


@pytest.fixture
def relaxed(gateway):
    """A gateway with every policy flag away from its default."""
    return gateway(
        "qwen3",
        *("--reasoning-field", "reasoning_content", "--tool-deltas", "eager"),
        *("--on-truncation", "length", "--invalid-calls", "forward"),
    )


@pytest.fixture
def restless(gateway):
    """A gateway that sends a heartbeat at every pause."""
    return gateway("qwen3", "--heartbeat", "0.01")
