"""What a graph gives after it is rewritten for a CPU, against the definitions in NumPy."""

import numpy as np
import onnxruntime
import pytest
from scipy.special import log_softmax, softmax

from posteval.core.models.graph import TARGETS, Graph, parse
from posteval.core.models.rewrites import VOCABULARY_TILE, rewrite_for_cpu

LEAST = np.finfo("f4").min
ATTENTION = """(float[] q, float[] k, float[] v, float[] mask, int64[5] repeated, int64[4] merged) => (float[] y) {
    two = Constant<value_ints = [2]>()  scale = Constant<value_float = 0.4>()
    k5 = Unsqueeze(k, two)  k_wide = Expand(k5, repeated)  keys = Reshape(k_wide, merged)
    v5 = Unsqueeze(v, two)  v_wide = Expand(v5, repeated)  values = Reshape(v_wide, merged)
    across = Transpose<perm = [0, 1, 3, 2]>(keys)  product = MatMul(q, across)  scaled = Mul(product, scale)
    masked = Add(scaled, mask)  weights = Softmax<axis = -1>(masked)  same = Identity(weights)  y = MatMul(same, values)
}"""


def rewritten(path, edit=lambda graph: None):
    graph = Graph(parse(path, ""), "")
    edit(graph)
    rewrite_for_cpu(graph)
    session = onnxruntime.InferenceSession(graph.proto.SerializeToString())
    return [node.op_type for node in graph.proto.graph.node], lambda **feed: session.run(None, feed)


def hiding(seen, value=LEAST):
    return np.where(seen, 0, value).astype("f4")


def masks(queries, keys, rng):
    row, column = np.arange(queries)[:, None], np.arange(keys)
    lengths = np.array([keys, (keys + 1) // 2])[:, None, None, None]
    return {
        "causal": hiding(column <= row),
        "causal, by infinity": hiding(column <= row, -np.inf),
        "sliding": hiding((column <= row) & (column > row - 9)),
        "ahead": hiding(column >= row),
        "padded on the right": hiding((column <= row) & (column < lengths)),
        "padded on the left, so that some queries see nothing": hiding((column <= row) & (column >= keys - lengths)),
        "one row for all queries": hiding(column < lengths),
        "one column for all keys": np.zeros((queries, 1), "f4"),
        "a weak mask, which scores can overcome": hiding(column <= row, -3),
        "a bias for each head": rng.normal(size=(6, queries, keys)).astype("f4"),
    }


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (7, 7), (17, 17), (150, 150), (70, 33)])
@pytest.mark.parametrize("groups", [1, 2, 6])
def test_attention_in_blocks_is_attention_under_any_mask(tmp_path, save_onnx, queries, keys, groups):
    rng = np.random.default_rng(0)
    operators, run = rewritten(save_onnx(tmp_path / "model.onnx", ATTENTION))
    assert not {"Softmax", "Expand"} & set(operators)
    q, k, v = (rng.normal(size=(2, *s, 4)).astype("f4") for s in ((6, queries), (groups, keys), (groups, keys)))
    shapes = {"repeated": np.array([2, groups, 6 // groups, keys, 4]), "merged": np.array([2, 6, keys, 4])}
    scores = q @ k.repeat(6 // groups, axis=1).swapaxes(2, 3) * np.float32(0.4)
    for name, mask in masks(queries, keys, rng).items():
        expected = softmax(scores + mask, axis=-1) @ v.repeat(6 // groups, axis=1)
        np.testing.assert_allclose(run(q=q, k=k, v=v, mask=mask, **shapes)[0], expected, atol=1e-5, err_msg=name)


def test_a_probe_inside_what_is_rewritten_keeps_its_value(tmp_path, save_onnx):
    _, run = rewritten(save_onnx(tmp_path / "model.onnx", ATTENTION), lambda graph: graph.keep(["product", "y"]))
    q, k, v = np.random.default_rng(0).normal(size=(3, 1, 1, 40, 4)).astype("f4")
    shapes = {"repeated": np.array([1, 1, 1, 40, 4]), "merged": np.array([1, 1, 40, 4])}
    product, _ = run(q=q, k=k, v=v, mask=hiding(np.tri(40)), **shapes)
    np.testing.assert_allclose(product, q @ k.swapaxes(2, 3), atol=1e-5)


@pytest.mark.parametrize("size", [5, VOCABULARY_TILE, 2 * VOCABULARY_TILE + 1])
@pytest.mark.parametrize(
    ("ending", "definition", "tiled"),
    [
        ("logits = Identity(raw)", lambda raw: raw, True),
        ("a = Div(raw, cap)  b = Tanh(a)  logits = Mul(b, cap)", lambda raw: 30 * np.tanh(raw / 30), True),
        ("a = Cos(raw)  logits = Mul(raw, a)", lambda raw: raw * np.cos(raw), False),
    ],
)
def test_log_probabilities_in_tiles_are_those_over_the_vocabulary(tmp_path, save_onnx, size, ending, definition, tiled):
    rng = np.random.default_rng(0)
    text = f"""(float[B, T, 4] states) => (float[B, T, V] logits) {{ cap = Constant<value_float = 30.0>()
        head = Transpose<perm = [1, 0]>(table)  raw = MatMul(states, head)  {ending} }}"""
    # Whole numbers multiply exactly, and these are large enough to overflow a plain exponential.
    table, states = (rng.integers(-9, 9, shape).astype("f4") for shape in ((size, 4), (2, size, 4)))
    operators, run = rewritten(save_onnx(tmp_path / "model.onnx", text, table=table), Graph.reduce_logits)
    assert ("Split" in operators) == tiled
    targets = np.stack([np.arange(size), rng.permutation(size)])[..., None]
    expected = np.take_along_axis(log_softmax(definition(states.astype(float) @ table.T), axis=2), targets, 2)
    np.testing.assert_allclose(run(states=states, **{TARGETS: targets})[0], expected, atol=1e-4)
    with pytest.raises(Exception, match=r"(?i)out of"):
        run(states=states, **{TARGETS: targets + 1})
