"""Gives one server one task, as an agent would, or sends it one saved request."""

import json
from dataclasses import asdict, dataclass, field

from gateway.verify.client import ChatServer
from gateway.verify.kinds import BROKEN, ReplyKind, arguments_of, declared_tools, judge, misfit
from gateway.verify.replies import ServerReply
from gateway.verify.saved import SavedRequest
from gateway.verify.scoring import Task
from gateway.verify.tools import Json, World


@dataclass(frozen=True, slots=True)
class Overrides:
    """What the command line changes in every request."""

    body: Json = field(default_factory=dict)
    stream: bool | None = None
    strict_tools: bool = False

    def apply(self, request: Json) -> Json:
        request = request | self.body
        if self.stream is not None:
            request["stream"] = self.stream
        if not request.get("stream"):
            request.pop("stream_options", None)
        if self.strict_tools and request.get("tools"):
            request["tools"] = [
                tool | {"function": tool["function"] | {"strict": True}}
                if "function" in tool
                else tool
                for tool in request["tools"]
            ]
        return request


@dataclass(frozen=True, slots=True)
class JudgedReply:
    kind: ReplyKind
    fault: str
    reply: ServerReply

    def __str__(self) -> str:
        calls = (f"{c.get('name')} {c.get('arguments', c.get('input'))}" for c in self.reply.calls)
        return f"{self.kind}: {self.fault or ', '.join(calls) or self.reply.content.strip()}"

    def to_json(self) -> Json:
        return {"kind": self.kind, "fault": self.fault, **asdict(self.reply)}


@dataclass(slots=True)
class Attempt:
    name: str
    request: Json  # the last one sent, which holds a task's earlier turns
    replies: list[JudgedReply] = field(default_factory=list)
    finished: bool | None = None  # a saved request has no score
    shortfall: str = ""

    @property
    def is_broken(self) -> bool:
        return any(each.kind in BROKEN for each in self.replies)

    @property
    def outcome(self) -> str:
        if self.finished is None:
            return "; ".join(map(str, self.replies))
        return self.shortfall or "finished"

    async def send(self, server: ChatServer) -> JudgedReply:
        """Count every choice, and return the first."""
        replies = await server.ask(self.request)
        self.replies += [JudgedReply(*judge(self.request, each), each) for each in replies]
        return self.replies[-len(replies)]


async def attempt(server: ChatServer, case: Task | SavedRequest, overrides: Overrides) -> Attempt:
    if isinstance(case, SavedRequest):
        sent = Attempt(case.name, overrides.apply(case.body))
        await sent.send(server)
        return sent
    tried = Attempt(case.name, overrides.apply({"stream": True, **case.request()}))
    tried.shortfall = await _loop(server, case, tried)
    tried.finished = not tried.shortfall
    return tried


async def _loop(server: ChatServer, task: Task, tried: Attempt) -> str:
    """Run the model's calls until it answers. Returns why the task is unfinished, or nothing."""
    world, results = World(), list[Json]()
    for turn in range(task.most_turns):
        tried.request = tried.request | {"messages": tried.request["messages"] + results}
        last = await tried.send(server)
        if last.reply.message.get("refusal"):
            return "the model refused"
        if last.kind is ReplyKind.ANSWER:
            return task.shortfall(last.reply.content, world)
        if last.kind not in (ReplyKind.CALL, ReplyKind.OFF_SCHEMA) or not last.reply.calls:
            return str(last)
        message = last.reply.as_history(turn)
        results = [message, *(_result(call, task, world) for call in message["tool_calls"])]
    return f"still calling after {task.most_turns} turns"


def _result(call: Json, task: Task, world: World) -> Json:
    """A call that breaks its schema is told how, so that the model can correct it."""
    name, arguments = call["function"]["name"], arguments_of(call["function"]) or {}
    fault = misfit(arguments, declared_tools(task.request())[name] or {})
    content = json.dumps({"error": fault}) if fault else world.run(name, arguments)
    return {"role": "tool", "tool_call_id": call["id"], "content": content}
