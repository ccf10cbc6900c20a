"""Models converted for an engine, in the user's cache folder."""

import re
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from warmfront.errors import InputError
from warmfront.models.checkpoint import Checkpoint
from warmfront.models.model import Model
from warmfront.models.user_cache import build_once, cache_folder, digest_of, progress

_ENGINES = {"numba": "numba", "openvino": "openvino", "gguf": "llama-cpp"}
_NAME_FILE = "name.txt"


class Conversion(NamedTuple):
    id: str
    model: str | None
    """None until a server uses a conversion that was made without a name."""
    engine: str
    size_bytes: int
    folder: Path


def convert_once(
    model: Model,
    checkpoint: Checkpoint | None,
    form: Literal["numba", "openvino", "gguf"],
    versions: Sequence[object],
    write: Callable[[Path], object],
) -> Path:
    """The folder that `write` filled for this model, now or earlier."""

    def convert(folder: Path) -> None:
        with progress(f"Converting {model.name} for {_ENGINES[form]} (only this once)"):
            write(folder)

    # Such a checkpoint may have been converted without its own head.
    untied = ["untied"] if checkpoint and checkpoint.untied_despite_config else []
    key = digest_of(model.fingerprint, *versions, *untied)
    folder = build_once(f"{form}/{key[:32]}", convert)
    with suppress(OSError):  # The cache folder may be read-only.
        (folder / _NAME_FILE).write_text(model.name, encoding="utf-8")
    return folder


def conversions() -> list[Conversion]:
    found = []
    for form, engine in _ENGINES.items():
        for folder in (cache_folder() / form).glob("*/"):
            if re.fullmatch("[0-9a-f]{32}", folder.name):
                label = folder / _NAME_FILE
                name = label.read_text("utf-8", "replace") if label.exists() else None
                size_bytes = sum(path.stat().st_size for path in folder.iterdir())
                found.append(Conversion(folder.name[:12], name, engine, size_bytes, folder))
    return sorted(found, key=lambda each: (each.model or "", each.engine, each.id))


def remove(conversion: Conversion) -> None:
    # Renamed first, so that no server ever starts on half a folder.
    leaving = conversion.folder.with_suffix(".removed")
    shutil.rmtree(leaving, ignore_errors=True)
    try:
        shutil.rmtree(conversion.folder.rename(leaving))
    except OSError as error:
        raise InputError(f"Cannot remove {conversion.folder}: {error.strerror}.") from error
