"""The words of a launch script's training command. The script is parsed, and nothing of it is run."""

import ast
import contextlib
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tree_sitter
import tree_sitter_bash
from tree_sitter import Node

from kuberl import limits
from kuberl.errors import InputError
from kuberl.verl.conditions import Word, all_of, any_of, negated, outcome_of

# Put around whatever only running the script could tell.
UNKNOWN = "\ufdd0"
OVERRIDE = re.compile(r"[+~]*(data|actor_rollout_ref|algorithm|trainer)\.[\w.]+=")
_SPLIT = "\ufdd1"  # where the shell would begin a new word
_STRAIGHT = (
    "program",
    "declaration_command",
    "variable_assignments",
    "pipeline",
    "redirected_statement",
    "compound_statement",
)
_EXPRESSIONS = ("test_command", "binary_expression", "unary_expression", "parenthesized_expression")
# How verl's scripts find out whether they are on Ascend's devices, which KubeRL does not run on.
_ASKS_FOR_NPU = re.compile(r"""\$\(\s*python3? -c ['"]import torch_npu['"][^|]*&& echo \w+ \|\| echo (\w+)\s*\)""")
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
    try:
        return list(_Shell(environment).commands(_parsed(source), certain=True))
    except (RecursionError, OverflowError):
        raise InputError(f"{name}: is nested too deeply, or its variables grow too large") from None


def _parsed(source: str) -> Node:
    return tree_sitter.Parser(tree_sitter.Language(tree_sitter_bash.language())).parse(source.encode()).root_node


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
            for child, is_reached in self._reached(node):
                yield from self.commands(child, certain=certain and is_reached)

    def _reached(self, node: Node) -> Iterator[tuple[Node, bool]]:
        """The children that may run, each with whether it is sure to. Each is judged once those before it have run."""
        if node.type == "list" and len(node.children) == 3:
            first, joint, second = node.children
            outcome = self._outcome(first)
            yield first, True
            if outcome is None or outcome == (joint.type == "&&"):
                yield second, outcome is not None
        elif node.type in ("if_statement", "case_statement"):
            is_sure = True
            for outcome, body in self._branches(node):
                is_sure = is_sure and outcome is not None
                yield from ((each, is_sure) for each in body if outcome is not False)
                if outcome:
                    return
        else:
            yield from ((child, node.type in _STRAIGHT) for child in node.named_children)

    def _branches(self, node: Node) -> Iterator[tuple[bool | None, Sequence[Node]]]:
        if node.type == "case_statement":
            subject, *items = (each for each in node.named_children if each.type != "comment")
            falls_through = any(each.type in (";&", ";;&") for item in items for each in item.children)
            for item in items:
                patterns = item.children_by_field_name("value")
                outcome = any_of(self._word(each, patterns=True).matches(self._word(subject).text) for each in patterns)
                yield None if falls_through else outcome, [each for each in item.named_children if each not in patterns]
            return
        clauses = [each for each in node.children if each.type in ("elif_clause", "else_clause")]
        for clause in (node, *clauses):
            then = next((each.start_byte for each in clause.children if each.type == "then"), 0)
            parts = [each for each in clause.named_children if each not in clauses and each.type != "comment"]
            tests = [each for each in parts if each.start_byte < then]
            outcome = self._outcome(tests[0]) if len(tests) == 1 else None if tests else True
            yield outcome, parts[len(tests) :]

    def _outcome(self, node: Node) -> bool | None:
        """Whether a condition holds."""
        parts = node.named_children
        if node.type == "test_command":
            return outcome_of(list(self._test_words(node, patterns=node.children[0].type == "[["))[1:-1])
        if node.type == "list" and len(node.children) == 3:
            return (all_of if node.children[1].type == "&&" else any_of)(map(self._outcome, parts))
        if len(parts) == 1 and node.children[0].type in ("!", "{"):
            outcome = self._outcome(parts[0])
            return negated(outcome) if node.children[0].type == "!" else outcome
        return None

    def _test_words(self, node: Node, *, patterns: bool) -> Iterator[Word]:
        for child in node.children:
            if child.type in _EXPRESSIONS:
                yield from self._test_words(child, patterns=patterns)
            elif child.type == "test_operator" or not child.is_named:
                yield Word(_text(child), is_operator=True)
            else:
                yield self._word(child, patterns=patterns)

    def _word(self, node: Node, *, patterns: bool = False) -> Word:
        text = _text(node) if node.type == "extglob_pattern" else self._value(node, quoted=True)
        is_pattern = patterns and node.type not in ("string", "raw_string")
        # A pattern with a quoted part, or with one of bash's own forms, is not worked out.
        is_known = UNKNOWN not in text and not (is_pattern and re.search(r"""[("'\\]""", _text(node)))
        return Word(text if is_known else None, is_pattern=is_pattern)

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
                value = self._expand(text.strip())
                return value if quoted else re.sub(r"\s+", _SPLIT, value)
            case "arithmetic_expansion":
                with contextlib.suppress(SyntaxError, ValueError, KeyError, ZeroDivisionError):
                    return str(self._number(ast.parse(re.sub("[${}]", "", text.strip()), mode="eval").body))
            case "command_substitution" if text.strip() == "$(pwd)":
                return self._expand("$PWD")
            case "command_substitution" if found := _ASKS_FOR_NPU.fullmatch(text.strip()):
                return found[1]
            case "word" | "number":
                return re.sub(r"\\(.)", r"\1", text)
        return _unknown(text)

    def _expand(self, text: str) -> str:
        if not (found := re.fullmatch(r"\$\{?(\w+|[@*])(?:\[[@*]\])?(:?[-=?].*?)?\}?", text, re.DOTALL)):
            return "" if text.startswith("${@:") else _unknown(text)
        if (value := self._variables.get(found[1])) or (value == "" and not (found[2] or "").startswith(":")):
            return value
        if not found[2] or "?" in found[2][:2] or self._sourced:
            return _unknown(f"${found[1]}, which is not set here")
        # The parser takes a default apart wrongly, so it is read again by itself.
        default = found[2].removeprefix(":")[1:]
        again = _parsed(f"x={default}" if '"' in default or default.startswith("'") else f'x="{default}"')
        given = again.children[0].child_by_field_name("value") if again.child_count == 1 else None
        value = self._value(given, quoted=True) if given and not again.has_error else _unknown(text)
        if found[2].startswith(("=", ":=")):
            self._variables[found[1]] = value
        return value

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
