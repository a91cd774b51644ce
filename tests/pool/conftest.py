import pytest

from .node import Node


@pytest.fixture
def make_node(tmp_path):
    nodes = []

    def make(gpus=0):
        nodes.append(Node(tmp_path / f"node{len(nodes)}", gpus))
        return nodes[-1]

    yield make
    for node in nodes:
        node.clear()
