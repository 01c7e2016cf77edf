"""Write a set of outputs so that a failure leaves earlier results whole."""

import signal
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dipy_cmm._support.errors import InputError


def refuse_existing(folder: str | Path, names: Iterable[str]) -> None:
    """Raise if `folder` already holds any of `names`."""
    for name in names:
        if (Path(folder) / name).exists():
            raise InputError(
                f"{Path(folder) / name} already exists. Choose another folder, "
                "or replace it with --force (force=True in Python)."
            )


@contextmanager
def staged_outputs(folder: str | Path, names: Iterable[str], *, force: bool) -> Iterator[Path]:
    """Yield an empty folder whose contents move into `folder` if the block succeeds.

    Parameters
    ----------
    folder : path
        Created if need be.
    names : iterable of str
        Files and directories, relative to `folder`, that this run replaces. Without `force`
        none may exist, which is checked on entry, before any long work. With it, all are
        removed on success, so that nothing stale stays beside the new results.
    """
    folder, names = Path(folder), list(names)
    if not force:
        refuse_existing(folder, names)
    created = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as scratch:
            new = Path(scratch, "new")
            new.mkdir()
            yield new
            moves = list(_moves(new, folder, {folder / name for name in names}))
            if not force:
                refuse_existing(folder, (str(to.relative_to(folder)) for _, to in moves))
            replaced = {folder / name for name in names} | {to for _, to in moves}
            with _uninterrupted():
                for index, path in enumerate(sorted(replaced)):
                    if path.exists():
                        path.replace(Path(scratch, str(index)))
                for source, destination in moves:
                    source.replace(destination)
    finally:
        if created:
            with suppress(OSError):  # not empty: the run succeeded
                folder.rmdir()


def _moves(new: Path, folder: Path, replaced: set[Path]) -> Iterator[tuple[Path, Path]]:
    """Merge into existing subfolders, which may hold the user's own files."""
    for source in new.iterdir():
        destination = folder / source.name
        if source.is_dir() and destination.is_dir() and destination not in replaced:
            yield from _moves(source, destination, replaced)
        else:
            yield source, destination


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Ignore Ctrl-C during the few renames that swap old results for new."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
