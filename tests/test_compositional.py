from functools import partial

import keras
import numpy as np
import pytest
from helpers import array, assert_close, normal
from hypothesis import given
from hypothesis import strategies as st

import mcn_keras as mcn
from mcn_keras.models import (
    DAG,
    DAGNetwork,
    DenseMCN,
    ShallowNetwork,
    TreeNetwork,
    match_parameters,
)
from mcn_keras.theory import Target, targets

pytestmark = pytest.mark.every_backend
UNEVEN = {"a": [0, 1, 2], "b": [2], "c": ["a", 3], "top": ["c", "b", "a", 0]}


@st.composite
def graphs(draw):
    known, nodes = list(range(draw(st.integers(1, 4)))), {}
    for name in "abcde"[: draw(st.integers(0, 5))]:
        nodes[name] = draw(st.lists(st.sampled_from(known), min_size=1, max_size=3))
        known.append(name)
    unread = [x for x in known if not any(x in sources for sources in nodes.values())]
    return dict(draw(st.permutations(list((nodes | {"top": unread}).items()))))


def node_by_node(model, graph, x, activation):
    values = dict(enumerate(x.T.astype(float)))
    for number, names in enumerate(graph.levels, start=1):
        layer = model.get_layer(f"level{number}")
        (kernel, bias, output_kernel, offset), row = layer.get_weights(), 0
        for place, name in enumerate(names):
            inputs = np.stack([values[source] for source in graph.nodes[name]], axis=1)
            place, row = (0, 0) if layer.shared else (place, row)
            hidden = activation(inputs @ kernel[row : row + inputs.shape[1]] + bias[place])
            values[name], row = hidden @ output_kernel[place] + offset[place], row + inputs.shape[1]
    return values[graph.output][:, None]


def scrambled(model):
    model.set_weights([normal(*w.shape, seed=i) for i, w in enumerate(model.weights)])
    return model


@given(graphs())
def test_a_level_at_once_equals_node_by_node(nodes):
    graph = DAG(nodes)
    model, x = scrambled(DAGNetwork(nodes, 3, "softplus")), normal(5, graph.inputs)
    assert model.count_params() == sum(3 * (len(sources) + 2) + 1 for sources in nodes.values())
    assert_close(model(x), node_by_node(model, graph, x, partial(np.logaddexp, 0)), 1e-4)


@pytest.mark.parametrize(("inputs", "levels"), [(2, 1), (5, 3), (8, 3)])
def test_a_shared_tree_has_one_nodes_weights_a_level(inputs, levels):
    model, x = scrambled(TreeNetwork(inputs, 4, shared=True)), normal(5, inputs)
    assert model.count_params() == levels * (4 * 4 + 1)
    assert_close(model(x), node_by_node(model, DAG.tree(inputs), x, partial(np.maximum, 0)))


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ({"a": [0, "b"], "b": ["a"], "top": ["b"]}, "cycle: . -> . -> ."),
        ({"a": [0, "a"]}, "cycle"),
        ({"a": [0], "b": [1]}, r"disconnected.*\['a', 'b'\]"),
        ({"a": [0, 2]}, "no node reads input 1"),
        ({"a": [0, 10**12]}, "no node reads input 1"),
        ({"a": ["x"]}, "'a' reads 'x'"),
        ({"a": [-1]}, "reads -1"),
        ({"a": []}, "list of sources"),
        ({}, "edges"),
    ],
)
def test_bad_graphs_are_explained(nodes, cause):
    with pytest.raises(ValueError, match=cause):
        DAGNetwork(nodes, 4)


def test_sharing_needs_equal_nodes():
    with pytest.raises(ValueError, match=r"equally many.*\[1, 3\]"):
        DAGNetwork(UNEVEN, 4, shared=True)


@pytest.mark.parametrize("target", [1, 150, 155, 156, 1000])
def test_matching_finds_the_nearest_size(target):
    best = min((10 * units + 1 for units in range(1, 200)), key=lambda size: abs(size - target))
    found = match_parameters(partial(ShallowNetwork, 8), target).count_params()
    assert abs(found - target) == abs(best - target)


def test_matching_takes_a_model_and_refuses_what_cannot_grow():
    tree = TreeNetwork(8, 35)
    found = match_parameters(partial(DenseMCN, 8), tree)
    assert found.count_params() == pytest.approx(tree.count_params(), rel=0.06)
    assert np.isfinite(array(found(normal(2, 8)))).all()
    with pytest.raises(ValueError, match="must gain parameters"):
        match_parameters(lambda units: ShallowNetwork(2, 1), 100)


def test_a_network_trains_saves_and_folds(tmp_path):
    (x, y), model = targets.figure4().sample(2000), DAGNetwork(UNEVEN, 8)
    model.compile(keras.optimizers.Adam(0.02), "mse")
    losses = model.fit(x, y, 100, 4, verbose=0).history["loss"]
    assert losses[-1] < y.var() / 3
    model.save(tmp_path / "m.keras")
    mcn.fold(model).save(tmp_path / "plain.keras")
    for name in ("m", "plain"):
        assert_close(keras.models.load_model(tmp_path / f"{name}.keras")(x), array(model(x)))


@pytest.mark.parametrize("optimizer", [keras.optimizers.Adam, mcn.training.Muon])
def test_adams_first_step_moves_every_shared_weight_by_the_rate(optimizer):
    model, (x, y) = TreeNetwork(8, 2, "softplus", shared=True), targets.figure7().sample(16)
    before = model.get_weights()[0]
    model.compile(optimizer(0.01) if optimizer is keras.optimizers.Adam else optimizer(0.05), "mse")
    model.train_on_batch(x, 100 * y)
    np.testing.assert_allclose(np.abs(model.get_weights()[0] - before), 0.01, rtol=0.02)


def test_the_papers_targets_at_points_worked_out_by_hand():
    assert targets.figure3()([[1, 0, 0, 1]]) == pytest.approx((4 * 16 + 5 * 81) ** 0.5)
    top = 1.1 * (2 * (1.1 * 1.18**2 - 1)) ** 2 - 1
    assert targets.figure7()([[0] * 8]) == pytest.approx(top)
    left, right = 0.6 * (1.1 * 0.7) ** 3, 0.6 * (1.9 * 2.8) ** 3
    found = targets.figure8()([[1, 0, 0, 0, 0, 0, 0, 1]])
    assert found == pytest.approx(1.3 * (1.2 * left + 1.3 * right) ** 0.5)


def test_noise_and_shuffling():
    clean = targets.figure8()
    x, y = clean.noisy(0.2).sample(20_000, seed=3)
    assert (y[:, 0] - clean(x)).std() == pytest.approx(0.2 * clean(x).std(), rel=0.03)
    np.testing.assert_array_equal(clean.shuffled()(x), clean(x[:, [0, 2, 4, 6, 1, 3, 5, 7]]))
    with pytest.raises(ValueError, match="order"):
        clean.shuffled([0] * 8)


def test_a_target_of_ones_own():
    graph = {"sum": [0, 1], "top": ["sum", 2]}
    assert Target.from_graph(graph, {"sum": np.add, "top": np.multiply})([[1, 2, 4]]) == [12]
    with pytest.raises(ValueError, match=r"same nodes.*top"):
        Target.from_graph(graph, {"sum": np.add})
    with pytest.raises(ValueError, match="not finite"):
        Target(lambda x: np.where(x[:, 0] > 0, 1, np.nan), 1).sample(50)
