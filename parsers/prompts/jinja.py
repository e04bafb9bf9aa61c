"""Runs a chat template as transformers does, but with the markers in its source sealed."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes

from parsers.prompts.renderer import TemplateRefusal
from parsers.prompts.sandbox import Sandbox
from parsers.prompts.seal import Seal

# These tags mark what a trainer computes its loss on, and mean nothing for a prompt.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")


class ChatTemplate:
    def __init__(self, source: str, seal: Seal, variables: Mapping[str, Any]) -> None:
        """Raises `ValueError` if the source is not a template."""
        environment = Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.filters["sealed_index"] = seal.index
        environment.globals["raise_exception"] = _raise
        for name, value in variables.items():
            environment.globals[name] = seal(value) if isinstance(value, str) else value
        source = _GENERATION_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if 1"), source)
        try:
            tree = environment.parse(source)
            _join_constants(tree)
            for literal in tree.find_all(nodes.Const):
                if isinstance(literal.value, str):
                    literal.value = seal(literal.value)
            for text in tree.find_all(nodes.TemplateData):
                text.data = seal(text.data)
            for item in [*tree.find_all(nodes.Getitem)]:
                _slice_around_seals(item)
            for loop in tree.find_all(nodes.For):
                _test_first(loop)
                _end_early(loop)
            self._template = environment.from_string(tree)
        except TemplateSyntaxError as error:
            where = f"line {error.lineno} of the chat template"
            raise ValueError(f"{where} is not Jinja: {seal.undo(str(error.message))}") from error
        self._fixed = frozenset(environment.globals)
        self._seal = seal

    def render(self, variables: Mapping[str, Any]) -> str:
        """Sealed text. A variable cannot replace one of the checkpoint's, such as `bos_token`."""
        free = {name: value for name, value in variables.items() if name not in self._fixed}
        try:
            return self._template.render(free)
        except RecursionError:
            raise
        except Exception as error:  # a template is a program, and may fail as any program does
            raise TemplateRefusal(self._seal.undo(str(error))[:300]) from None


def _join_constants(tree: nodes.Template) -> None:
    """Work out the strings that a template builds at its top from constants, so as to seal them.

    Hunyuan's builds each marker from a name and a suffix, as in `'<think{}>'.format(suffix)`.
    """
    stores = Counter(name.name for name in tree.find_all(nodes.Name) if name.ctx != "load")
    known: dict[str, str] = {}

    def value(node: nodes.Node) -> str | None:
        match node:
            case nodes.Const(value=str(constant)):
                return constant
            case nodes.Name(name=name):
                return known.get(name)
            case nodes.Call(node=nodes.Getattr(node=form, attr="format"), args=[part], kwargs=[]):
                text, filling = value(form), value(part)
                if text and filling is not None and re.fullmatch(r"[^{}]*\{\}[^{}]*", text):
                    return text.replace("{}", filling)
        return None

    for node in tree.body:
        if isinstance(node, nodes.Assign) and (text := value(node.node)) is not None:
            node.node = nodes.Const(text, lineno=node.lineno)
            if isinstance(node.target, nodes.Name) and stores[node.target.name] == 1:
                known[node.target.name] = text


def _slice_around_seals(item: nodes.Getitem) -> None:
    """Make a slice such as LFM2.5's `content[7:]` count a sealed `<think>` as seven characters."""

    def moved(bound: nodes.Expr | None) -> nodes.Expr | None:
        if not isinstance(bound.node if isinstance(bound, nodes.Neg) else bound, nodes.Const):
            return bound
        return nodes.Filter(item.node, "sealed_index", [bound], [], None, None, lineno=item.lineno)

    if isinstance(item.arg, nodes.Slice):
        item.arg.start, item.arg.stop = moved(item.arg.start), moved(item.arg.stop)


def _test_first(loop: nodes.For) -> None:
    """Turn a loop body `set x; if a and b` into `if a: if b: set x`, ready for `_end_early`."""
    match loop.body:
        case [*sets, nodes.If(test=nodes.And() as both, elif_=[], else_=[]) as last]:
            tested = {name.name for name in both.find_all(nodes.Name)}
            if all(_sets_other_than(each, tested) for each in sets) and not both.find(nodes.Call):
                inner = nodes.If(both.right, [*sets, *last.body], [], [], lineno=last.lineno)
                loop.body = [nodes.If(both.left, [inner], [], [], lineno=last.lineno)]


def _sets_other_than(node: nodes.Node, names: set[str]) -> bool:
    """Whether the node only sets a variable, and that is not one of `names`."""
    match node:
        case nodes.Assign(target=nodes.Name(name=name)):
            return name not in names and not node.find(nodes.Call)
    return False


def _end_early(loop: nodes.For) -> None:
    """Add a `break` to a loop whose whole body is under one flag, which then cannot change again.

    Gemma's templates search in this way once for each message, which takes quadratic time.
    """
    match loop:
        case nodes.For(target=nodes.Name(name=item), body=[nodes.If() as only], else_=[]):
            flag = only.test.node if isinstance(only.test, nodes.Not) else only.test
            if not isinstance(flag, nodes.Getattr) or not isinstance(flag.node, nodes.Name):
                return
            if flag.node.name in (item, "loop"):
                return
            if not only.body:
                only.body = [nodes.Break()]
            elif not only.elif_ and not only.else_:
                only.else_ = [nodes.Break()]


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    if isinstance(value, Iterator):  # llama.cpp's filters give a list where Jinja's give this
        value = [*value]
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
