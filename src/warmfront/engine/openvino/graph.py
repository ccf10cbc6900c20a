"""Write a checkpoint as an OpenVINO graph whose attention reads and writes pages.

The graph takes the tokens of all sequences in one flat run, and gives logits only for the rows
named in `wanted_rows`. The rotary angles are inputs, because 16-bit arithmetic inside the graph
could not tell neighbouring positions apart.
"""

from pathlib import Path
from typing import Any

import numpy as np

from warmfront.engine.openvino.runtime import PagedAttention, ops, ov, plugin_ops
from warmfront.engine.openvino.weights import constant
from warmfront.models.architecture import DecoderConfig, DeltaNetConfig
from warmfront.models.checkpoint import Checkpoint

GRAPH_VERSION = 2
Node = Any

_PAGE_TABLES = ("past_lens", "subsequence_begins", "block_indices", "block_indices_begins")
_ROW_TABLES = ("row_indices", "row_indices_begins", "row_interval")


def write_graph(checkpoint: Checkpoint, path: Path, weight_bits: int | None = None) -> None:
    """Without `weight_bits`, each matrix is compressed about as much as its file has it."""
    ov.save_model(_Graph(checkpoint, weight_bits).build(), path, compress_to_fp16=False)


def recurrent_inputs(config: DecoderConfig) -> dict[str, tuple[int, ...]]:
    """The graph's tables of recurrent state, each with the shape of one sequence's row."""
    if not (net := config.delta_net):
        return {}
    rows = {
        "conv": (sum(net.widths), net.linear_conv_kernel_dim),
        "delta": (net.linear_num_value_heads, net.linear_value_head_dim, net.linear_key_head_dim),
    }
    return {f"{kind}_state.{at}": rows[kind] for at in config.recurrent_layers for kind in rows}


def read_graph(core: Any, config: DecoderConfig, path: Path) -> Any:
    """`core` must have loaded its CPU plugin, which is what defines paged attention."""
    graph = core.read_model(path)
    # The file format drops these notes.
    for node in graph.get_ops():
        if node.get_type_name() == "Convert" and _widens_floats(node):
            # Without it, every weight would be copied to 32 bits.
            node.get_rt_info()["decompression_0"] = ""
        elif node.get_type_name() == "PagedAttentionExtension":
            for side in "kv":
                node.get_rt_info()[f"num_{side}_heads"] = config.num_key_value_heads
                node.get_rt_info()[f"{side}_head_size"] = config.head_dim
    return graph


def _widens_floats(convert: Node) -> bool:
    source = convert.input_value(0)
    is_constant = source.get_node().get_type_name() == "Constant"
    return is_constant and bool(source.get_element_type().is_real())


class _Graph:
    def __init__(self, checkpoint: Checkpoint, weight_bits: int | None) -> None:
        self._weight_bits = weight_bits
        self._config = checkpoint.config
        self._tensors, self._biases = checkpoint.tensors, checkpoint.biases
        self._inputs: dict[str, Node] = {}
        for name in ("input_ids", "wanted_rows", *_PAGE_TABLES):
            self._input(name, [-1], ov.Type.i32)
        self._input("max_context_len", [], ov.Type.i32)
        for name in ("cos", "sin"):
            self._input(name, [-1, 1, 1, self._config.rotary_dim], ov.Type.f32)
        for name in _ROW_TABLES if self._config.delta_net else ():
            self._input(name, [-1], ov.Type.i32)
        for name, shape in recurrent_inputs(self._config).items():
            self._input(name, [-1, *shape], ov.Type.f32)

    def build(self) -> Any:
        embeddings = self._table("token_embd.weight")
        hidden = ops.gather(embeddings, self._inputs["input_ids"], 0)
        for layer in range(self._config.num_hidden_layers):
            name = f"blk.{layer}"
            normed = self._norm(hidden, f"{name}.attn_norm")
            if self._config.delta_net and layer in self._config.recurrent_layers:
                attended, output = self._recur(normed, layer, self._config.delta_net), "ssm_out"
            else:
                attended, output = self._attend(normed, layer), "attn_output"
            if layer == self._config.num_hidden_layers - 1:
                # The last keys and values are stored: the other rows have no further use.
                hidden = ops.gather(hidden, self._inputs["wanted_rows"], 0)
                attended = ops.gather(attended, self._inputs["wanted_rows"], 0)
            hidden = ops.add(hidden, self._linear(attended, f"{name}.{output}"))
            normed = self._norm(hidden, f"{name}.ffn_norm")
            gate = ops.swish(self._linear(normed, f"{name}.ffn_gate"))
            inner = ops.multiply(gate, self._linear(normed, f"{name}.ffn_up"))
            hidden = ops.add(hidden, self._linear(inner, f"{name}.ffn_down"))
        logits = ops.matmul(
            self._norm(hidden, "output_norm"),
            self._table("output.weight") if "output.weight" in self._tensors else embeddings,
            transpose_a=False,
            transpose_b=True,
        )
        return ov.Model([logits], list(self._inputs.values()))

    def _input(self, name: str, shape: list[int], element_type: Any) -> Node:
        self._inputs[name] = ops.parameter(shape, element_type, name=name)
        self._inputs[name].output(0).set_names({name})
        return self._inputs[name]

    def _table(self, name: str) -> Node:
        """A row for each token. Four bits would cost more accuracy here than in all the rest."""
        table = self._tensors[name]
        return constant(table.read(), max(self._weight_bits or table.bits, 8))

    def _linear(self, rows: Node, *names: str) -> Node:
        """The results of one or more layers, side by side."""
        weights = [self._tensors[f"{name}.weight"].read() for name in names]
        if len({each.dtype for each in weights}) > 1:
            weights = [each.astype(np.float32) for each in weights]
        bits = self._weight_bits or max(self._tensors[f"{name}.weight"].bits for name in names)
        product = ops.matmul(rows, constant(np.concatenate(weights), bits), False, transpose_b=True)
        biases = self._biases(names)
        return ops.add(product, ops.constant(np.concatenate(biases))) if biases else product

    def _norm(self, rows: Node, name: str) -> Node:
        # Spelled exactly as the CPU plugin's pattern for its fused RMS norm.
        variance = ops.reduce_mean(ops.power(rows, np.float32(2)), [-1], keep_dims=True)
        deviation = ops.sqrt(ops.add(variance, np.float32(self._config.rms_norm_eps)))
        scaled = ops.multiply(rows, ops.power(deviation, np.float32(-1)))
        return ops.multiply(self._floats(name), scaled)

    def _floats(self, name: str) -> Node:
        return ops.constant(self._tensors[f"{name}.weight"].read().astype(np.float32))

    def _rotated(self, rows: Node, name: str, head_count: int) -> Node:
        size = self._config.head_dim
        heads = _reshaped(rows, head_count, 1, size)
        if f"{name}_norm.weight" in self._tensors:
            heads = self._norm(heads, f"{name}_norm")
        turning = self._config.rotary_dim
        if turning < size:
            heads, still = ops.variadic_split(heads, 3, [turning, size - turning]).outputs()
        # Spelled exactly as the pattern for the fused rotary embedding.
        low = ops.slice(heads, [0], [turning // 2], [1], [3])
        high = ops.slice(heads, [turning // 2], [np.iinfo(np.int32).max], [1], [3])
        turned = ops.concat([ops.multiply(high, np.float32(-1)), low], -1)
        rotated = ops.add(
            ops.multiply(heads, self._inputs["cos"]), ops.multiply(turned, self._inputs["sin"])
        )
        if turning < size:
            rotated = ops.concat([rotated, still], -1)
        return _reshaped(rotated, head_count * size)

    def _attend(self, rows: Node, layer: int) -> Node:
        config = self._config
        names = [f"blk.{layer}.attn_{side}" for side in "qkv"]
        widths = [self._tensors[f"{name}.weight"].shape[0] for name in names]
        # One product in place of three: short passes spend much of their time between nodes.
        queries, keys, values = ops.variadic_split(self._linear(rows, *names), 1, widths).outputs()
        if config.delta_net:
            # Within each head, the query is followed by a gate.
            heads = _reshaped(queries, config.num_attention_heads, 2 * config.head_dim)
            queries, gates = ops.split(heads, 2, 2).outputs()
        inputs = [
            self._rotated(queries, names[0], config.num_attention_heads),
            self._rotated(keys, names[1], config.num_key_value_heads),
            values,
            self._input(f"key_cache.{layer}", [-1] * 4, ov.Type.dynamic),
            self._input(f"value_cache.{layer}", [-1] * 4, ov.Type.dynamic),
            *(self._inputs[name] for name in _PAGE_TABLES),
            ops.constant(np.float32(config.head_dim**-0.5)),
            *_switched_off("i32", "f32[0]"),  # A sliding window, and ALiBi.
            self._inputs["max_context_len"],
            # Scores, cache rotation, sparse attention, sinks, eviction and speculation.
            *_switched_off("i32[0]", "i32[0]", "i32[0]", "f32[0]", "f32[0]", "i32", "i32"),
            *_switched_off("f32[0,0,0,0]", "i32", *["i32[0]"] * 4, "u8[0]", "i32[0]"),
        ]
        attended = PagedAttention(_outputs(inputs)).output(0)
        if config.delta_net:
            return ops.multiply(attended, ops.sigmoid(_reshaped(gates, widths[0] // 2)))
        return attended

    def _recur(self, rows: Node, layer: int, net: DeltaNetConfig) -> Node:
        """A gated delta net, up to its output projection."""
        name, heads, size = f"blk.{layer}", net.linear_num_value_heads, net.linear_value_head_dim
        names = [f"{name}.{part}" for part in ("attn_qkv", "attn_gate", "ssm_alpha", "ssm_beta")]
        widths = [sum(net.widths), heads * size, heads, heads]
        mixed, gates, steps, betas = ops.variadic_split(
            self._linear(rows, *names), 1, widths
        ).outputs()
        indices, begins, interval = (self._inputs[table] for table in _ROW_TABLES)
        tables = [
            self._inputs["subsequence_begins"],
            indices,
            begins,
            self._inputs["past_lens"],
            interval,
        ]
        kernel = [self._floats(f"{name}.ssm_conv1d"), ops.constant(np.zeros(widths[0], np.float32))]
        inputs = [mixed, self._inputs[f"conv_state.{layer}"], *kernel, *tables]
        mixed = ops.swish(plugin_ops().create("PagedCausalConv1D", _outputs(inputs), {}))
        sides = ops.variadic_split(mixed, 1, list(net.widths)).outputs()
        steps = ops.softplus(ops.add(steps, self._floats(f"{name}.ssm_dt")))
        inputs = [
            *(
                _reshaped(side, width // size, size)
                for side, width in zip(sides, net.widths, strict=True)
            ),
            self._inputs[f"delta_state.{layer}"],
            ops.multiply(steps, self._floats(f"{name}.ssm_a")),
            ops.sigmoid(betas),
            *tables,
        ]
        settings = {"use_qk_l2norm": True, "q_l2_norm_eps": 1e-6, "k_l2_norm_eps": 1e-6}
        recalled = plugin_ops().create("PagedGatedDeltaNet", _outputs(inputs), settings)
        normed = _reshaped(self._norm(recalled, f"{name}.ssm_norm"), heads * size)
        return ops.multiply(normed, ops.swish(gates))


def _reshaped(rows: Node, *shape: int) -> Node:
    return ops.reshape(rows, [0, *shape], special_zero=True)


def _outputs(nodes: list[Node]) -> list[Node]:
    return [each if isinstance(each, ov.Output) else each.output(0) for each in nodes]


def _switched_off(*signatures: str) -> list[Node]:
    """Zeros and empty tensors, for the optional inputs of paged attention."""
    types = {"i32": np.int32, "f32": np.float32, "u8": np.uint8}
    return [
        ops.constant(np.zeros([0] * each.count("0"), types[each.partition("[")[0]]))
        for each in signatures
    ]
