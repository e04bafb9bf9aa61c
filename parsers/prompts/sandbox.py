"""Jinja's sandbox, with short cuts for what a chat template does for every message.

Most of a template's time goes on deciding that `message.role` is safe. Each short cut gives just
what the sandbox would have given.
"""

from types import BuiltinMethodType
from typing import Any

from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

_DICT_ATTRIBUTES = frozenset(dir(dict))
_SCOPES = frozenset({"_loop_vars", "_block_vars"})  # which Jinja adds to a call, and drops again
_STRING_METHODS = frozenset({"startswith", "endswith", "strip", "lstrip", "rstrip", "split"})
_DATA = frozenset({str, int, bool, float, list, dict, type(None)})


class Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if (kind is Namespace or kind is LoopContext) and attribute[0] != "_":
            value = getattr(obj, attribute, self)
            if type(value) in _DATA:
                return value
        if kind is str and attribute in _STRING_METHODS:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs.keys() <= _SCOPES:
            if type(function) is Macro:
                return function(context.eval_ctx, *args)
            if type(function) is BuiltinMethodType and type(function.__self__) is str:
                return function(*args)
        return super().call(context, function, *args, **kwargs)
