"""What runs beside a model's code in the sandbox: it calls that code's functions as asked, and sends back plain data.

This file is sent there as text, so it uses the standard library alone. The code can tamper with all of it, and gains
nothing but the chance to give its answers another way.
"""

import json
import os
import re
import sys
from collections.abc import ItemsView, Iterator, KeysView, ValuesView
from fractions import Fraction
from typing import Any, TextIO

_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}


def encode(value: Any) -> Any:
    if value is None or isinstance(value, bool | str | float):
        return value
    if isinstance(value, int):
        return ["int", hex(value)]  # decimal digits are limited in number
    if isinstance(value, complex):
        return ["complex", [value.real, value.imag]]
    if isinstance(value, bytes | bytearray):
        return ["bytes", value.hex()]
    if isinstance(value, dict):
        return ["dict", [[encode(key), encode(each)] for key, each in value.items()]]
    for name, kind in (*_COLLECTIONS.items(), ("iterator", Iterator | range)):
        if isinstance(value, kind):
            return [name, [encode(each) for each in value]]
    if isinstance(value, KeysView | ValuesView | ItemsView):
        return encode(list(value))
    if isinstance(value, re.Match):
        return True
    if isinstance(value, Fraction):
        return ["fraction", [hex(value.numerator), hex(value.denominator)]]
    if type(value).__module__ == "numpy":
        return encode(value.tolist())
    raise TypeError(f"a {type(value).__name__} is not plain data")


def decode(value: Any) -> Any:
    """Makes built-in types only, so no comparison with the result can be rigged."""
    if value is None or isinstance(value, bool | str | float):
        return value
    name, content = value
    match name:
        case "int":
            return int(content, 16)
        case "complex":
            return complex(*map(float, content))
        case "fraction":
            return Fraction(*(int(each, 16) for each in content))
        case "bytes":
            return bytes.fromhex(content)
        case "dict":
            return {decode(key): decode(each) for key, each in content}
        case "iterator":
            return iter([decode(each) for each in content])
    return _COLLECTIONS[name](map(decode, content))


def own_pipes() -> tuple[TextIO, TextIO]:
    """Moves stdin and stdout to descriptors of their own, so that the code may print."""
    pipes = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    for descriptor in (0, 1, 2):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    return pipes


def main() -> None:
    requests, replies = own_pipes()
    # Not __main__, so that a demonstration under the usual guard does not run.
    module = sys.modules["solution"] = type(sys)("solution")
    for line in requests:
        request = json.loads(line)
        try:
            if "source" in request:
                exec(compile(request["source"], "solution.py", "exec"), vars(module))
                reply = {"value": None}
            else:
                function = vars(module)[request["name"]]
                reply = {"value": encode(function(*decode(request["args"]), **decode(request["kwargs"])))}
        except Exception as error:
            reply = {"raised": type(error).__name__, "message": str(error)[:200]}  # type: ignore[dict-item]
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
