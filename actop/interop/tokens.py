"""Operators by a piece of text, which can go where objects cannot: into a graph or a pickle."""

import secrets
from typing import Any
from weakref import WeakValueDictionary

live: WeakValueDictionary[str, Any] = WeakValueDictionary()


def issue(operator: object) -> str:
    token = secrets.token_hex(8)
    live[token] = operator
    return token
