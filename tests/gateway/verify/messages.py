"""Replies for the tests' servers."""

import json

from gateway.verify.tasks import TASKS

BY_QUESTION = {task.question: task for task in TASKS}


def calling(*calls):
    """Each call is a name, and its arguments as a value or as text."""
    texts = [(name, each if isinstance(each, str) else json.dumps(each)) for name, each in calls]
    return {"tool_calls": [{"function": {"name": name, "arguments": text}} for name, text in texts]}


def solving(body):
    """Follows a task's own solution, one call a turn."""
    task = BY_QUESTION[body["messages"][0]["content"]]
    done = sum(message["role"] == "tool" for message in body["messages"])
    if done < len(task.solution):
        return {"reasoning": "Next step.", **calling(task.solution[done])}
    return {"content": json.dumps(task.value) if task.value else f"Done: {', '.join(task.says)}."}
