"""Which values a setting takes, judged without pydantic."""

import re
from typing import get_args, get_type_hints

from .keys import Settings

# Each key's type, rule and meaning.
DECLARED = {k: get_args(hint) for k, hint in get_type_hints(Settings, include_extras=True).items()}


def allows(rule: tuple[str, ...] | str, text: str) -> bool:
    return (
        text in rule
        if isinstance(rule, tuple)
        else text.isprintable() and bool(re.match(rule, text))
    )
