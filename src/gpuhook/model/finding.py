"""What one of `doctor`'s checks reports."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal


@dataclass
class Finding:
    check: str
    verdict: Literal["ok", "warn", "fail"]
    message: str
    remedy: str = ""


Findings = Iterator[Finding]
