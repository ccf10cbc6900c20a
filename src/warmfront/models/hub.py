"""Fetch a model from Hugging Face, once. Later starts never touch the network."""

from collections.abc import Callable
from pathlib import Path

import httpx2
import huggingface_hub
from huggingface_hub import constants, errors

from warmfront.errors import InputError


def download(repository: str, first: list[str], needed: Callable[[Path], list[Path]]) -> Path:
    """Fetch the files `first`, then those that `needed` names after checking them.

    So a model that cannot be served is refused before its gigabytes are fetched.
    """
    # The library would otherwise name the installed frameworks and tools in each request.
    constants.HF_HUB_DISABLE_TELEMETRY = True
    try:
        if cached := _already_fetched(repository, needed, first):
            return cached
        folder = Path(huggingface_hub.snapshot_download(repository, allow_patterns=first))
        for path in needed(folder):
            huggingface_hub.hf_hub_download(
                repository, path.relative_to(folder).as_posix(), revision=folder.name
            )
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
            "with safetensors weights, or one GGUF file as OWNER/NAME/FILE.gguf."
        ) from error
    except (OSError, httpx2.HTTPError) as error:
        raise InputError(
            f"{repository} is not a local path, and downloading it failed: "
            f"{str(error).strip().partition(chr(10))[0]} Check the name and the connection."
        ) from error
    return folder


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
