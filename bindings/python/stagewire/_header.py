"""The lists in the library's public header, which is installed with the package."""

import re
from dataclasses import make_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

_TEXT = (Path(__file__).parent / "include" / "stagewire.h").read_text()


def _entries(macro: str, pattern: str) -> list[Any]:
    definition = _TEXT.partition(f"#define {macro}(X)")[2].partition("\n\n")[0]
    return re.findall(rf"\bX\({pattern}", definition)


def _names_by_value(macro: str) -> dict[int, str]:
    return {int(value): name for value, name in _entries(macro, r'\w+, (\d+), "([^"]+)"')}


DTYPE_NAMES = _names_by_value("SW_DTYPE_LIST")
STATUS_NAMES = _names_by_value("SW_STATUS_LIST")
COUNTER_NAMES: list[str] = _entries("SW_COUNTER_LIST", r"(\w+)")

# A frozen dataclass with an int for each counter, for others to extend.
if TYPE_CHECKING:

    class Counts:
        def __getattr__(self, name: str) -> int: ...

else:
    Counts = make_dataclass("Counts", [(name, int) for name in COUNTER_NAMES], frozen=True)
