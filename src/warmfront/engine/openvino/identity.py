"""What exported keys and values mean."""

from collections.abc import Sequence

from warmfront.engine.openvino.graph import GRAPH_VERSION
from warmfront.engine.openvino.runtime import ov
from warmfront.models.model import Model
from warmfront.models.user_cache import digest_of


def state_fingerprint(model: Model, in_bf16: bool, compression: Sequence[object]) -> str:
    arithmetic = (ov.Core().get_property("CPU", "FULL_DEVICE_NAME"), in_bf16)
    return digest_of(model.fingerprint, ov.__version__, GRAPH_VERSION, arithmetic, *compression)
