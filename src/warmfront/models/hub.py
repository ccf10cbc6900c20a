"""Fetch a model from Hugging Face, once. Later starts never touch the network."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2
import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import build_hf_headers, validate_repo_id  # type: ignore[attr-defined]

from warmfront.errors import InputError

_START_BYTES = 4096
_QUANTISED = re.compile(r"(.*?)(-00001-of-\d{5})?\.gguf", re.IGNORECASE)


def download(
    repository: str,
    first: list[str],
    needed: Callable[[Path], list[Path]],
    check: Callable[[], object] = lambda: None,
) -> Path:
    """Fetch the files `first`, then those that `needed` names after checking them.

    So a model that cannot be served is refused before its gigabytes are fetched. `check` may refuse
    it sooner still, and is called only if there is something to fetch.
    """
    with _asking(repository):
        if cached := _already_fetched(repository, needed, first):
            return cached
        check()
        folder = Path(huggingface_hub.snapshot_download(repository, allow_patterns=first))
        for path in needed(folder):
            huggingface_hub.hf_hub_download(
                repository, path.relative_to(folder).as_posix(), revision=folder.name
            )
    return folder


def start_of(repository: str, file: str) -> bytes:
    """A file's first bytes, or none: any trouble is left for the download to report."""
    url = huggingface_hub.hf_hub_url(repository, file)
    headers = build_hf_headers() | {"Range": f"bytes=0-{_START_BYTES - 1}"}
    session = huggingface_hub.get_session()
    with (
        suppress(OSError, httpx2.HTTPError),
        session.stream("GET", url, headers=headers, follow_redirects=True, timeout=10) as response,
    ):
        return next(response.iter_bytes(_START_BYTES), b"")
    return b""


def gguf_with(repository: str, quantisation: str) -> str:
    """The GGUF file whose name ends in a quantisation, such as Q4_K_M."""
    with _asking(repository):
        fetched = [
            file.relative_to(snapshot).as_posix()
            for snapshot in _snapshots(repository)
            for file in snapshot.rglob("*")
        ]
        if found := _matching(fetched, quantisation):
            return found
        files = huggingface_hub.list_repo_files(repository)
    if found := _matching(files, quantisation):
        return found
    offered = sorted({re.split("[-./]", stem)[-1] for stem in _models(files).values()})
    choice = f"Choose one of: {', '.join(offered)}." if offered else "It has no GGUF files."
    raise InputError(f"{repository} has no {quantisation} file. {choice}")


def _snapshots(repository: str) -> Iterator[Path]:
    validate_repo_id(repository)
    name = repo_folder_name(repo_id=repository, repo_type="model")
    return Path(constants.HF_HUB_CACHE, name).glob("snapshots/*/")


def _models(files: Iterable[str]) -> dict[str, str]:
    """Each GGUF file that begins a language model, and its name without its ending."""
    matches = filter(None, map(_QUANTISED.fullmatch, files))
    return {each[0]: each[1] for each in matches if not re.search(r"mmproj|-of-\d{5}$", each[1])}


def _matching(files: Iterable[str], quantisation: str) -> str | None:
    ending = re.compile(rf"(^|[-._/]){re.escape(quantisation)}$", re.IGNORECASE)
    found = {file: stem for file, stem in sorted(_models(files).items()) if ending.search(stem)}
    # Q4_K_M before UD-Q4_K_M, which can be asked for by its own name.
    return min(found, key=lambda file: len(found[file].rpartition("/")[2]), default=None)


@contextmanager
def _asking(repository: str) -> Iterator[None]:
    # The library would otherwise name the installed frameworks and tools in each request.
    constants.HF_HUB_DISABLE_TELEMETRY = True
    try:
        yield
    except errors.HFValidationError as error:
        raise InputError(
            f"{repository} is neither a file, a folder nor a Hugging Face name such as "
            "HuggingFaceTB/SmolLM2-360M-Instruct."
        ) from error
    except errors.GatedRepoError as error:
        raise InputError(
            f"{repository} is gated. Accept its terms on Hugging Face, then run `hf auth login`."
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise InputError(
            f"{repository} is not a local path, and Hugging Face has no such model. Check the "
            "spelling; for a private model, run `hf auth login`."
        ) from error
    except errors.RemoteEntryNotFoundError as error:
        raise InputError(
            f"{repository} lacks {error.response.url.path.rpartition('/')[2]}. Name a repository "
            "with safetensors weights, or one GGUF file as OWNER/NAME:QUANT or "
            "OWNER/NAME/FILE.gguf."
        ) from error
    except (OSError, httpx2.HTTPError) as error:
        raise InputError(
            f"{repository} is not a local path, and downloading it failed: "
            f"{str(error).strip().partition(chr(10))[0]} Check the name and the connection."
        ) from error


def _already_fetched(
    repository: str, needed: Callable[[Path], list[Path]], first: list[str]
) -> Path | None:
    try:
        folder = Path(
            huggingface_hub.snapshot_download(
                repository, allow_patterns=first, local_files_only=True
            )
        )
        return folder if all(path.is_file() for path in needed(folder)) else None
    except (FileNotFoundError, InputError):
        # An interrupted download looks like a broken model. Fetching again tells them apart.
        return None
