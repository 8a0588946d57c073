"""What every section of the benchmark is given."""

from dataclasses import dataclass
from pathlib import Path

from native import Native


@dataclass(frozen=True)
class Context:
    native: Native
    scratch: Path  # an empty folder
    rounds: int
    only: str  # a part of the labels of the cases to run

    def wants(self, case: object) -> bool:
        return self.only in str(case)
