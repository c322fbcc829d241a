"""The words of a launch script's training command. The script is parsed, and nothing of it is run."""

import ast
import contextlib
import operator
import re
from collections.abc import Iterator, Mapping
from typing import Any

import tree_sitter
import tree_sitter_bash
from tree_sitter import Node

from kuberl import limits
from kuberl.errors import InputError

# Put around whatever only running the script could tell.
UNKNOWN = "\ufdd0"
OVERRIDE = re.compile(r"[+~]*(data|actor_rollout_ref|algorithm|trainer)\.[\w.]+=")
_SPLIT = "\ufdd1"  # where the shell would begin a new word
_STRAIGHT = ("program", "declaration_command", "variable_assignments", "list", "pipeline", "redirected_statement")
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.floordiv}


def training_command(name: str, source: str, environment: Mapping[str, str]) -> list[tuple[str, int]]:
    """Each word, with its line."""
    commands = _commands(name, source, environment)
    found = [(node, words) for node, words in commands if any(OVERRIDE.match(word) for word, _ in words)]
    if not found:
        raise InputError(f"{name}: has no command with verl's overrides, such as data.train_files=FILE")
    if len(found) > 1:
        lines = " and ".join(str(words[0][1]) for _, words in found)
        raise InputError(f"{name}: has commands with verl's overrides on lines {lines}; keep one")
    if (node := found[0][0]).has_error or (node.next_sibling and node.next_sibling.is_error):
        raise InputError(f"{name}:{node.start_point.row + 1}: this command is not shell that can be read")
    return found[0][1]


def caveats(name: str, source: str) -> Iterator[str]:
    """What the script does that is not followed, and may matter."""
    for _, ((word, line), *_) in _commands(name, source, {}):
        if word in ("source", "."):
            yield f"{name}:{line}: the sourced file was not read. If it changes variables, give those keys."
        elif word in ("cd", "pushd"):
            yield f"{name}:{line}: the script changes folder. Save the manifest in that one, if it has relative paths."


def _commands(name: str, source: str, environment: Mapping[str, str]) -> list[tuple[Node, list[tuple[str, int]]]]:
    tree = tree_sitter.Parser(tree_sitter.Language(tree_sitter_bash.language())).parse(source.encode())
    try:
        return list(_Shell(environment).commands(tree.root_node, certain=True))
    except (RecursionError, OverflowError):
        raise InputError(f"{name}: is nested too deeply, or its variables grow too large") from None


class _Shell:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self._variables = {**environment, "@": "", "*": ""}
        self._sourced = False  # another file, which may set anything

    def commands(self, node: Node, *, certain: bool) -> Iterator[tuple[Node, list[tuple[str, int]]]]:
        """`certain` is whether the node runs just once, whatever happens."""
        if node.type == "variable_assignment":
            self._assign(node, certain)
        elif node.type == "for_statement" and (variable := node.child_by_field_name("variable")):
            self._variables[_text(variable)] = _unknown(f"${_text(variable)}, which a loop sets")
        if node.type == "command":
            words = self._command(node)
            if words and words[0][0] in ("source", "."):
                self._sourced = True
            if words and words[0][0] not in ("echo", "printf"):
                yield node, words
        elif node.type != "variable_assignment":
            for index, child in enumerate(node.named_children):
                straight = node.type in _STRAIGHT and not (node.type == "list" and index)
                yield from self.commands(child, certain=certain and straight)

    def _command(self, node: Node) -> list[tuple[str, int]]:
        words = list[tuple[str, int]]()
        end = node.start_byte
        for part in (each for each in node.named_children if each.type not in ("variable_assignment", "comment")):
            new = [(word, part.start_point.row + 1) for word in self._words(part)]
            if words and new and _slice(node, end, part.start_byte, False) == "\\ ":  # the parser splits here
                new[0] = (f"{words.pop()[0]} {new[0][0]}", new[0][1])
            words = words + new
            end = part.end_byte
        return words

    def _assign(self, node: Node, certain: bool) -> None:
        name = _text(node.children[0]).partition("[")[0]
        value = node.child_by_field_name("value")
        if value and value.type == "array":
            text = _SPLIT.join(
                word for each in value.named_children if each.type != "comment" for word in self._words(each)
            )
        else:
            text = self._value(value, quoted=True) if value else ""
        if node.children[1].type == "+=":
            text = self._variables.get(name, "") + (_SPLIT if value and value.type == "array" else "") + text
        if not certain or node.children[0].type == "subscript":
            text = _unknown(f"${name}, which line {node.start_point.row + 1} may or may not set")
        if len(text) > limits.MANIFEST_BYTES:
            raise OverflowError
        self._variables[name] = text

    def _words(self, node: Node) -> list[str]:
        return [word for word in self._value(node, quoted=False).split(_SPLIT) if word]

    def _value(self, node: Node, *, quoted: bool) -> str:
        text = _text(node)
        match node.type:
            case "raw_string":
                return text[1:-1]
            case "string" | "concatenation" | "command_name":
                inside = node.type == "string"
                parts = []
                start = node.start_byte
                for child in (child for child in node.named_children if child.type != "string_content"):
                    # The parser counts white space before an expansion as part of it.
                    begin = child.end_byte - len(_text(child).lstrip().encode())
                    parts += [_slice(node, start, begin, inside), self._value(child, quoted=quoted or inside)]
                    start = child.end_byte
                return "".join([*parts, _slice(node, start, node.end_byte, inside)])[inside : -1 if inside else None]
            case "simple_expansion" | "expansion":
                value = self._expand(text.strip(), node)
                return value if quoted else re.sub(r"\s+", _SPLIT, value)
            case "arithmetic_expansion":
                with contextlib.suppress(SyntaxError, ValueError, KeyError, ZeroDivisionError):
                    return str(self._number(ast.parse(re.sub("[${}]", "", text.strip()), mode="eval").body))
            case "command_substitution" if text.strip() == "$(pwd)":
                return self._expand("$PWD", node)
            case "word" | "number":
                return re.sub(r"\\(.)", r"\1", text)
        return _unknown(text)

    def _expand(self, text: str, node: Node) -> str:
        if not (found := re.fullmatch(r"\$\{?(\w+|[@*])(?:\[[@*]\])?(:?[-=?].*?)?\}?", text, re.DOTALL)):
            return "" if text.startswith("${@:") else _unknown(text)
        if (value := self._variables.get(found[1])) or (value == "" and not (found[2] or "").startswith(":")):
            return value
        if not found[2] or "?" in found[2][:2] or self._sourced:
            return _unknown(f"${found[1]}, which is not set here")
        return "".join(self._value(child, quoted=True) for child in node.named_children[1:])

    def _number(self, node: Any) -> int:
        if isinstance(node, ast.BinOp):
            if abs(result := _OPERATORS[type(node.op)](self._number(node.left), self._number(node.right))) >> 63:
                raise ValueError
            return int(result)
        return int(self._variables[node.id] if isinstance(node, ast.Name) else ast.unparse(node))


def _text(node: Node) -> str:
    return (node.text or b"").decode()


def _slice(node: Node, start: int, end: int, in_quotes: bool) -> str:
    text = (node.text or b"")[start - node.start_byte : end - node.start_byte].decode()
    return re.sub(r'\\(?:\n|([$"\\`]))', r"\1", text) if in_quotes else text


def _unknown(what: str) -> str:
    return f"{UNKNOWN}{''.join(c if not c.isspace() else chr(0xFDD2) for c in what[:80])}{UNKNOWN}"


def unknown_part(value: Any) -> str | None:
    """What in this value only running the script could tell, if anything."""
    parts = str(value).replace("\\ufdd0", UNKNOWN).replace("\\ufdd2", " ").split(UNKNOWN)
    return parts[1].replace("\ufdd2", " ") if len(parts) > 1 else None
