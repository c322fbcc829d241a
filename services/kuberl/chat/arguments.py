"""Arguments that are written as bare text between tags, so that only the tool's schema gives their types."""

import re
from collections.abc import Sequence
from typing import Any

from transformers.utils.chat_parsing import parse_response

from kuberl.chat.calls import ToolSchema

# In the order in which they are tried. Text that is none of a parameter's types stays text.
_TYPES = ("null", "integer", "number", "boolean", "object", "array")
_DEEPEST = 4  # of unions and references, which may be circular


def typed(body: str, pattern: str, close: str, name: str, tools: Sequence[ToolSchema]) -> dict[str, Any]:
    """`pattern` matches one argument up to its `close`, with the groups `key` and `value`. Raises ValueError."""
    # A value may end with the text, or else every tag that is not closed would cost a search to the end.
    whole = rf"{pattern}(?:{re.escape(close)}|\Z)"
    if body.strip() and (not body.rstrip().endswith(close) or re.sub(whole, "", body, flags=re.DOTALL).strip()):
        raise ValueError(f"it should hold only arguments, each with a name, a value and {close}")
    field = {
        "content": "xml-inline",
        "content_args": {"tag_pattern": whole},
        "transform": {"function": {"name": "tool", "arguments": "{content}"}},
    }
    schema = {"name": "tool", "parameters": {"properties": _properties(name, tools)}}
    parsed = parse_response(body, {"start_anchor": close, "fields": {"call": field}}, prefix="", tools=[schema])
    return dict(parsed["call"]["function"]["arguments"]) if parsed else {}


def _properties(name: str, tools: Sequence[ToolSchema]) -> dict[str, Any]:
    """Each parameter's types as a plain list. transformers follows no reference, and trusts a schema's shape."""
    found = (tool["function"].get("parameters") for tool in tools if tool["function"].get("name") == name)
    parameters = _mapping(next(found, None))
    plain = {}
    for key, schema in _mapping(parameters.get("properties")).items():
        types = _types(schema, _mapping(parameters.get("$defs")), _DEEPEST) or list(_TYPES)
        # Where text is allowed, "007" must stay that text.
        plain[key] = {"type": [each for each in _TYPES if each in types and ("string" not in types or each == "null")]}
    return plain


def _types(schema: Any, definitions: dict[str, Any], depth: int) -> list[Any]:
    if not isinstance(schema, dict) or not depth:
        return []
    types = [*_list(schema.get("type")), *(["null"] if schema.get("nullable") else [])]
    if "number" in types:
        types.append("integer")  # so that a long one keeps its digits
    if any(isinstance(choice, str) for choice in _list(schema.get("enum"))):
        types.append("string")
    inner = [each for key in ("anyOf", "oneOf", "allOf") for each in _list(schema.get(key))]
    inner.append(definitions.get(str(schema.get("$ref")).rpartition("/")[2]))
    return [*types, *(found for each in inner for found in _types(each, definitions, depth - 1))]


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
