"""What the conformance checks find."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from gradwire.errors import GradwireError

_ENGINE = Path(__file__).parents[1]


class Fault(Exception):
    """The plugin breaks the contract. The message says how, and what to do."""


class Skip(Exception):
    """A check does not apply. The message says why."""


@dataclass(frozen=True)
class Finding:
    """The outcome of one check."""

    check: str
    outcome: Literal["passed", "failed", "skipped"]
    reason: str = ""


@dataclass
class Report:
    """A plugin's findings, and the figures that were measured on the way."""

    name: str
    kind: str
    findings: list[Finding] = field(default_factory=list)
    figures: dict[str, float] = field(default_factory=dict)

    @property
    def failures(self) -> dict[str, str]:
        """The reason for each check that failed."""
        return {each.check: each.reason for each in self.findings if each.outcome == "failed"}

    def attempt(self, check: str, run: Callable[[], object]) -> bool:
        """Run a check and note its outcome. Tells whether it passed."""
        try:
            run()
            self.findings.append(Finding(check, "passed"))
        except Skip as skip:
            self.findings.append(Finding(check, "skipped", str(skip)))
        except Exception as error:
            self.findings.append(Finding(check, "failed", explain(error)))
        return self.findings[-1].outcome == "passed"

    def __str__(self) -> str:
        lines = [f"{self.kind} {self.name}"]
        for each in self.findings:
            outcome = "FAILED" if each.outcome == "failed" else each.outcome
            lines.append(f"  {outcome:<8} {each.check}{': ' * bool(each.reason)}{each.reason}")
        return "\n".join(line.replace("\n", "\n" + 11 * " ") for line in lines)


def explain(error: Exception) -> str:
    """Word an error for the report. Any but a `Fault` comes with the frames that are not the engine's."""
    if isinstance(error, Fault):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not Path(frame.filename).is_relative_to(_ENGINE)]
    what = [str(error)] if isinstance(error, GradwireError) else traceback.format_exception_only(error)
    return "\n".join(line.rstrip() for line in [*what, *traceback.format_list(own)])
