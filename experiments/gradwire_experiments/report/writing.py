"""A report's files."""

from contextlib import suppress
from pathlib import Path

from gradwire.storage import files
from gradwire_experiments.report import generations, tables
from gradwire_experiments.report.comparison import Comparison
from gradwire_experiments.report.page import page
from gradwire_experiments.report.plots import Plots


def write(comparison: Comparison, out: Path, title: str) -> None:
    """`report.html` in `out`, and the figures and tables in its folder `report`."""
    folder, sheet = out / "report", tables.sheet(comparison)
    with files.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    evolved = generations.rows(comparison)
    by_generation, texts = generations.sheet(comparison), dict[Path, str]()
    for name, rows, own in (("table", comparison.rows, sheet), ("generations", evolved, by_generation)):
        paths = [folder / f"{name}.{suffix}" for suffix in ("csv", "md", "tex")]
        if own:
            texts |= dict(
                zip(paths, (tables.as_csv(rows), tables.as_markdown(own), tables.as_latex(own)), strict=True)
            )
            continue
        for path in paths:  # an earlier report's
            with suppress(OSError):
                path.unlink()
    texts[out / "report.html"] = page(
        comparison, sheet, by_generation, Plots(comparison, folder).draw(), title
    )
    for path, text in texts.items():
        files.replace(path, text.encode(errors="backslashreplace"))
