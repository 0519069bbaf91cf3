"""Progress bars on standard error, silent unless that is a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ocl_data.errors import printable


@contextmanager
def progress_bar(
    title: str, total: int | None, *, in_bytes: bool = False
) -> Iterator[Callable[[int], None]]:
    """Show a bar while the block runs, and give the function that advances it."""
    if not sys.stderr.isatty():
        yield lambda amount: None
        return
    from rich import console, progress

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn() if in_bytes else progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=console.Console(stderr=True),
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(printable(title), total=total)
        yield lambda amount: bar.advance(task, amount)
