"""The same agent behind FastAPI.

Run it with `OTEL_AGENT_ENABLED=1 uvicorn --app-dir examples/shop shop_app:app`.
"""

from typing import Annotated

from fastapi import Body, FastAPI, Request
from shop_agent import ask

from otel_agent import continue_trace

app = FastAPI()


@app.post("/chat")
def chat(request: Request, message: Annotated[str, Body(embed=True)]) -> dict[str, str]:
    with continue_trace(request.headers):
        return {"answer": ask(message)}
