"""Takes users' text out of a diagnosis before it is stored, logged or sent.

Excerpts are the plain case. A client also chooses the keys within tool schemas and tool inputs,
which paths spell out, its conversation ids, its block types and the model's name.
"""

import re
from collections.abc import Callable
from dataclasses import replace

from warmfront.apis.exchange import UNKNOWN_MODEL
from warmfront.diagnosis.paths import public_path, public_rejection, public_stretch
from warmfront.diagnosis.results import Diagnosis, Miss

_MODEL = re.compile(r"[\w.:/@%+\[\]-]{1,200}", re.ASCII)
_STOP_REASON = re.compile(r"[A-Za-z_]{1,40}")
_MAX_MODELS = 1000
_MAX_NAME_LENGTH = 200
_MAX_TEXT_LENGTH = 1000


def scrub(
    diagnosis: Diagnosis, digest: Callable[[str], str], billed_models: set[str], *, excerpts: bool
) -> Diagnosis:
    """A copy that is safe to keep. With `excerpts`, its miss keeps its text and its whole path.

    `billed_models` gathers the names that a provider has vouched for.
    """
    stop_reason = diagnosis.stop_reason
    return replace(
        diagnosis,
        model=_public_model(diagnosis, billed_models),
        workspace=plain(diagnosis.workspace, _MAX_NAME_LENGTH),
        conversation=digest(f"conversation {diagnosis.workspace} {diagnosis.conversation}"),
        stop_reason=stop_reason if stop_reason and _STOP_REASON.fullmatch(stop_reason) else None,
        rejection=diagnosis.rejection and plain(public_rejection(diagnosis.rejection)),
        miss=diagnosis.miss and _scrub_miss(diagnosis.miss, excerpts),
    )


def plain(text: str, limit: int = _MAX_TEXT_LENGTH) -> str:
    """One line with nothing in it that a terminal would act on."""
    text = text[:limit]
    return text if text.isprintable() else "".join(c if c.isprintable() else "?" for c in text)


def _public_model(diagnosis: Diagnosis, billed_models: set[str]) -> str:
    """A name that no provider accepted is only something that a client typed."""
    name = plain(diagnosis.model, _MAX_NAME_LENGTH)
    if diagnosis.billed is not None:
        if len(billed_models) < _MAX_MODELS:
            billed_models.add(name)
        return name
    # Prices match a part of a name, so they cannot vouch for one that got an error.
    estimated = diagnosis.predicted and diagnosis.predicted.cost
    priced = (estimated or diagnosis.server) and (diagnosis.status or 0) < 300
    return name if name in billed_models or (priced and _MODEL.fullmatch(name)) else UNKNOWN_MODEL


def _scrub_miss(miss: Miss, excerpts: bool) -> Miss:
    return replace(
        miss,
        fix=plain(miss.fix),
        path=miss.path and (plain(miss.path) if excerpts else public_path(miss.path)),
        before=miss.before if excerpts else None,
        after=miss.after if excerpts else None,
        outline=tuple(map(public_stretch, miss.outline)),
    )
