"""A transformers model: loaded, surveyed, and then changed to run on pages."""

from typing import Any, NamedTuple

import torch
import torch._inductor.config
import transformers
from transformers.integrations.moe import ExpertsInterface

from warmfront.engine.torch import layers
from warmfront.engine.torch.arithmetic import TILE_LANES
from warmfront.engine.torch.runtime import Tensor, first_line
from warmfront.errors import InputError
from warmfront.models.model import Model

_PAGED, _SURVEY = "warmfront", "warmfront_survey"


class AttentionShape(NamedTuple):
    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    scale: float
    window: int
    cap: float
    sinks: Tensor | None


class DeltaShape(NamedTuple):
    convolution: tuple[int, int]
    """The inputs that it remembers, and their channels."""
    state: tuple[int, int, int]


def _survey(
    module: Any, queries: Tensor, keys: Tensor, values: Tensor, *_: Any, **options: Any
) -> tuple[Tensor, None]:
    """An attention function that only notes what it is asked for."""
    (_, heads, rows, size), scale = queries.shape, options.get("scaling")
    shape = AttentionShape(
        heads,
        keys.shape[1],
        size,
        values.shape[3],
        size**-0.5 if scale is None else float(scale),
        options.get("sliding_window") or 0,
        float(options.get("softcap") or 0),
        options.get("s_aux"),
    )
    module.warmfront_calls = [*getattr(module, "warmfront_calls", []), shape]
    return queries.new_zeros(1, rows, heads, shape.value_size), None


transformers.AttentionInterface.register(_PAGED, layers.paged_attention)
transformers.AttentionInterface.register(_SURVEY, _survey)
ExpertsInterface.register(_PAGED, layers.experts)


class Network:
    """It is plain transformers until `use_pages`."""

    def __init__(self, model: Model, device: Any, dtype: Any, context_tokens: int) -> None:
        self._name, self._device, self._context_tokens = model.name, device, context_tokens
        transformers.logging.disable_progress_bar()
        try:
            config = transformers.AutoConfig.from_pretrained(model.path, trust_remote_code=False)
            self.long_rope = _settle_rope(config.get_text_config(), context_tokens)
            self.module, missing = _load(model, config, device, dtype)
        except torch.OutOfMemoryError as error:
            raise InputError(
                f"{model.name} does not fit in the GPU's free memory at 16 bits. Use a GGUF file "
                "with --engine llama-cpp."
            ) from error
        except Exception as error:  # transformers raises nothing narrower.
            reason = first_line(error)
            raise InputError(f"transformers cannot load {model.name}: {reason}") from error
        if missing:
            # transformers would go on with random numbers in their place.
            raise InputError(f"{model.name} lacks weights, such as {min(missing)}.")
        self.decoder = self.module.get_decoder()
        self.config = self.module.config.get_text_config()
        self.vocabulary: int = self.module.get_input_embeddings().num_embeddings
        self._use("eager", "eager")

    def plain_logits(self, ids: list[int], rows: int) -> Tensor:
        """The last rows of logits, as transformers computes them."""
        inputs = torch.tensor([ids], device=self._device)
        return self.module(input_ids=inputs, use_cache=False, logits_to_keep=rows).logits[0, -rows:]

    def use_pages(self) -> tuple[list[AttentionShape], list[DeltaShape]]:
        """Put our layers in, and say what memory each needs."""
        self._use(_SURVEY, "eager")
        self.plain_logits([0, 0], 1)
        modules = list(self.decoder.modules())
        attending = [module for module in modules if hasattr(module, "warmfront_calls")]
        recurrent = list(filter(layers.is_delta_net, modules))
        shapes = [shape for module in attending for shape in module.warmfront_calls]
        if feature := self._unpageable(shapes, len(attending)):
            raise self.refusal(f"it has {feature}")
        for group in (attending, recurrent):
            for at, module in enumerate(group):
                module.warmfront_layer = torch.tensor([at])
        for module in {*modules, self.module.get_output_embeddings()}:
            layers.replace_forward(module)
            if hasattr(module, "rope_type"):
                module.rope_type = _static_rope(module.rope_type)
        self._use(_PAGED, _PAGED)
        return shapes, [
            DeltaShape(
                (each.conv_kernel_size - 1, each.conv_dim),
                (each.num_v_heads, each.head_k_dim, each.head_v_dim),
            )
            for each in recurrent
        ]

    def compile(self) -> None:
        """Once for each kind of layer, and for any count of rows above one.

        The last norm is compiled too: PyTorch's own would sum in an order that suits the batch.
        """
        torch._dynamo.config.specialize_float = True
        torch._dynamo.config.recompile_limit = 256
        torch.fx.experimental._config.use_duck_shape = False
        options = {"deterministic": True, "split_reductions": False}
        if hasattr(torch._inductor.config, "batch_invariant"):  # Older releases lack it.
            options["batch_invariant"] = True
        children = list(self.decoder.children())
        stacks = [child for child in children if isinstance(child, torch.nn.ModuleList)]
        norms = [child for child in children if "Norm" in type(child).__name__]
        for module in [*(layer for stack in stacks for layer in stack), *norms]:
            module.compile(dynamic=True, options=options)

    def logits(self, ids: Tensor, positions: Tensor, wanted: Tensor | None) -> Tensor:
        """`positions` has three rows. `wanted` picks rows, and None takes all."""
        has_axes = "mrope_section" in (getattr(self.config, "rope_parameters", None) or {})
        output = self.module(
            input_ids=ids[None],
            position_ids=positions[:, None] if has_axes else positions[:1],
            use_cache=False,
            logits_to_keep=0 if wanted is None else wanted,
        )
        return output.logits[0]

    def refusal(self, reason: str) -> InputError:
        return InputError(
            f"The torch engine cannot run {self._name} ({self.config.model_type}): {reason}. Get "
            "a GGUF file of it, and use --engine llama-cpp."
        )

    def _use(self, attention: str, experts: str) -> None:
        """Only in the language model. A vision tower keeps what it was loaded with."""
        configs = [getattr(module, "config", self.config) for module in self.decoder.modules()]
        for config in {id(config): config for config in [self.config, *configs]}.values():
            config._attn_implementation, config._experts_implementation = attention, experts

    def _unpageable(self, shapes: list[AttentionShape], modules: int) -> str | None:
        """Features that a short prompt would not show."""
        config = self.config
        kinds = set(getattr(config, "layer_types", None) or ())
        window = getattr(config, "sliding_window", None) or self._context_tokens
        slides = window < self._context_tokens and (not kinds or "sliding_attention" in kinds)
        unknown = kinds - {"full_attention", "sliding_attention", "linear_attention"}
        features = {
            "no attention that can be replaced": not shapes,
            "layers that run more than once": len(shapes) > modules,
            f"layers of the kind {min(unknown, default='')}": unknown,
            "a window that only its mask states": slides and not any(x.window for x in shapes),
            "too many heads to a key": any(x.heads > TILE_LANES * x.kv_heads for x in shapes),
        }
        return next((feature for feature, present in features.items() if present), None)


def _static_rope(kind: Any) -> Any:
    """Dynamic frequencies change only past the model's context, but wait for the GPU to see that.

    Some models have a kind for each type of layer.
    """
    if isinstance(kind, dict):
        return {layer_type: _static_rope(each) for layer_type, each in kind.items()}
    return "default" if kind == "dynamic" else kind


def _settle_rope(config: Any, context_tokens: int) -> bool:
    """Phi's frequencies change as a sequence passes some length, which would void its cached keys.

    So the whole context decides, as in vLLM and llama.cpp. True if that takes the long ones.
    """
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") != "longrope":
        return False
    is_long: bool = context_tokens > rope["original_max_position_embeddings"]
    rope["short_factor"] = rope["long_factor"] = rope["long_factor" if is_long else "short_factor"]
    return is_long


def _load(model: Model, config: Any, device: Any, dtype: Any) -> tuple[Any, set[str]]:
    if quantisation := getattr(config, "quantization_config", None):
        # transformers' kernels for these come from the network, and sum in no fixed order.
        quantisation["dequantize"] = True
    has_vision = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    kind = (
        transformers.AutoModelForImageTextToText
        if has_vision
        else transformers.AutoModelForCausalLM
    )
    module, report = kind.from_pretrained(
        model.path,
        config=config,
        dtype=dtype,
        device_map={"": device},
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
    )
    return module.eval().requires_grad_(False), set(report["missing_keys"])
