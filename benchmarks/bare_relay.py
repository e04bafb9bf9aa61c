"""The floor for a Python gateway: FastAPI passing an engine's bytes on, parsing nothing."""

import contextlib

import aiohttp
import typer
import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import StreamingResponse


def main(engine: str, port: int = 8000) -> None:
    @contextlib.asynccontextmanager
    async def lifespan(_):
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(engine, connector=connector) as session:
            yield {"session": session}

    app = FastAPI(lifespan=lifespan)

    @app.get("/ready")
    async def ready():
        return {}

    @app.post("/v1/chat/completions")
    async def relay(request: Request):
        await request.body()
        leg = {"token_ids": [1], "sampling_params": {}}

        async def passed_on():
            async with request.state.session.post("/inference/v1/generate", json=leg) as response:
                async for data in response.content.iter_any():
                    yield data

        return StreamingResponse(passed_on(), media_type="text/event-stream")

    uvicorn.run(app, port=port, log_level="warning", backlog=4096)


if __name__ == "__main__":
    typer.run(main)
