"""The policy as an ONNX model. The graph is written out here, so a checkpoint costs only its weights."""

import onnx
import onnx.parser
from onnx import numpy_helper

from posteval.demo.policy import BLOCKS, HEADS, WIDTH, Policy
from posteval.demo.tokens import VOCABULARY

PROBES = [f"block{n}_{part}" for n in range(BLOCKS) for part in ("attention", "mlp", "output")]


def to_onnx(policy: Policy) -> onnx.ModelProto:
    """input_ids and attention_mask to logits. Padding may be on either side."""
    model = onnx.parser.parse_model(_GRAPH)
    for name, weights in policy.state_dict().items():
        model.graph.initializer.append(numpy_helper.from_array(weights.numpy(), name.replace(".", "_")))
    return model


def _norm(out: str, x: str, layer: str) -> str:
    return f"{out} = LayerNormalization({x}, {layer}_weight, {layer}_bias)"


def _linear(out: str, x: str, layer: str) -> str:
    return f"""
        {layer}_transposed = Transpose({layer}_weight)
        {layer}_product = MatMul({x}, {layer}_transposed)
        {out} = Add({layer}_product, {layer}_bias)"""


def _block(n: int) -> str:
    b, layer, x = f"block{n}", f"blocks_{n}", f"block{n - 1}_output" if n else "embedding"
    return f"""
        {_norm(f"{b}_normed", x, f"{layer}_attention_norm")}
        {_linear(f"{b}_qkv", f"{b}_normed", f"{layer}_qkv")}
        {b}_by_head = Reshape({b}_qkv, split_heads)
        {b}_heads_first = Transpose<perm = [0, 2, 1, 3]>({b}_by_head)
        {b}_q, {b}_k, {b}_v = Split<axis = 1, num_outputs = 3>({b}_heads_first)
        {b}_k_transposed = Transpose<perm = [0, 1, 3, 2]>({b}_k)
        {b}_dots = MatMul({b}_q, {b}_k_transposed)
        {b}_scaled = Mul({b}_dots, scale)
        {b}_masked = Where(visible, {b}_scaled, hidden)
        {b}_pattern = Softmax({b}_masked)
        {b}_attended = MatMul({b}_pattern, {b}_v)
        {b}_tokens_first = Transpose<perm = [0, 2, 1, 3]>({b}_attended)
        {b}_joined = Reshape({b}_tokens_first, join_heads)
        {_linear(f"{b}_attention", f"{b}_joined", f"{layer}_mix")}
        {b}_middle = Add({x}, {b}_attention)
        {_norm(f"{b}_normed_again", f"{b}_middle", f"{layer}_mlp_norm")}
        {_linear(f"{b}_up", f"{b}_normed_again", f"{layer}_up")}
        {b}_relu = Relu({b}_up)
        {_linear(f"{b}_mlp", f"{b}_relu", f"{layer}_down")}
        {b}_output = Add({b}_middle, {b}_mlp)"""


_GRAPH = f"""
    <ir_version: 9, opset_import: ["": 18]>
    policy (int64[batch, tokens] input_ids, int64[batch, tokens] attention_mask)
        => (float[batch, tokens, {len(VOCABULARY)}] logits)
    <
        int64 one = {{1}},
        float scale = {{{(WIDTH // HEADS) ** -0.5}}}, float hidden = {{-1e9}},
        int64[2] as_queries = {{1, 3}}, int64[2] as_keys = {{1, 2}},
        int64[4] split_heads = {{0, 0, {3 * HEADS}, {WIDTH // HEADS}}}, int64[3] join_heads = {{0, 0, {WIDTH}}}
    >
    {{
        position = CumSum<exclusive = 1>(attention_mask, one)
        query_position = Unsqueeze(position, as_queries)
        key_position = Unsqueeze(position, as_keys)
        is_past = LessOrEqual(key_position, query_position)
        key_mask = Unsqueeze(attention_mask, as_keys)
        is_real = Equal(key_mask, one)
        visible = And(is_past, is_real)
        token_vectors = Gather(tokens_weight, input_ids)
        position_vectors = Gather(positions_weight, position)
        embedding = Add(token_vectors, position_vectors)
        {"".join(map(_block, range(BLOCKS)))}
        {_norm("final_norm", f"block{BLOCKS - 1}_output", "norm")}
        {_linear("logits", "final_norm", "head")}
    }}"""
