"""The settings as a pydantic model, for its messages and its JSON schema."""

import difflib
from functools import partial
from types import GenericAlias
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, ConfigDict, Field, ValidationError, create_model

from ...model.errors import Refusal, quoted
from . import keys
from .rules import DECLARED, allows

WANTED = {
    keys.PROGRAM: "a program's name or its absolute path",
    keys.GPU_ID: "one id from `gpuhook list`",
    keys.NAMESPACE: "the name of a namespace",
}


def _check(pattern: str, text: str) -> str:
    if not allows(pattern, text):
        raise ValueError(f"should be {WANTED.get(pattern, 'an absolute path')}")
    return text


def _field(key: str) -> Any:
    kind, rule, meaning = DECLARED[key]
    default = getattr(keys.Settings, key)
    if isinstance(rule, tuple):
        kind = Literal[rule]
    elif rule:
        pattern = Field(json_schema_extra={"pattern": rule})
        kind = Annotated[str, AfterValidator(partial(_check, rule)), pattern]
    if isinstance(default, tuple):
        kind, default = GenericAlias(list, kind), list(default)
    return kind, Field(default, description=meaning)


Model = create_model(
    "Model",
    __doc__="gpuhook's settings: /etc/gpuhook/config.toml, then /etc/gpuhook/conf.d/*.toml.",
    __config__=ConfigDict(title="gpuhook settings", extra="forbid", strict=True),
    **{key: _field(key) for key in DECLARED},
)


def validate(path: str, table: dict[str, object]) -> dict[str, object]:
    try:
        return dict(Model.model_validate(table).model_dump(exclude_unset=True))
    except ValidationError as error:
        first = error.errors()[0]
    key = str(first["loc"][0])
    if first["type"] == "extra_forbidden":
        close = difflib.get_close_matches(key, DECLARED, 1)
        guess = f"did you mean {close[0]}? " if close else ""
        cause = f"{path}: unknown key {quoted(key)}"
        raise Refusal(cause, f"{guess}valid keys: {', '.join(DECLARED)}")
    wanted = first["msg"].removeprefix("Value error, ").removeprefix("Input ")
    wanted = wanted.replace("a valid boolean", "true or false, without quotes")
    raise Refusal(f"{path}: {key} cannot be {quoted(first['input'])}", f"it {wanted}")
