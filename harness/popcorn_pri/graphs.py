"""Random graphs in CSR form, with int32 indices and float32 values."""

import torch
from torch import Tensor

from harness import sizes
from harness.popcorn_pri.dimensions import head_count, sample_multihead_dims, varied


def random_node_degrees(num_nodes: int, avg_degree: int, *, min_degree: int = 1, spread: int = 8) -> Tensor:
    """Uniform within `spread` of the average. Their sum is a size, so it repeats when a shape must."""
    return _degrees(num_nodes, avg_degree, min_degree, spread).to(_default_device())


def csr_row_ptr_from_degrees(degree: Tensor) -> Tensor:
    return torch.cat([degree.new_zeros(1), degree.cumsum(0)]).to(torch.int32)


def random_csr_row_ptr(num_nodes: int, avg_degree: int) -> Tensor:
    return _rows(num_nodes, avg_degree)[0]


def make_csr_graph(
    num_nodes_default: int,
    avg_degree_default: int,
    feat_dim_default: int,
    *,
    jitter_nodes: bool = True,
    jitter_feat: bool = True,
    mode: str | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Row pointers, column indices and node features."""
    nodes = varied(num_nodes_default, "num_nodes", mode) if jitter_nodes else num_nodes_default
    features = varied(feat_dim_default, "feat_dim", mode, align=8) if jitter_feat else feat_dim_default
    row_ptr, edges = _rows(nodes, avg_degree_default)
    return row_ptr, _columns(nodes, edges), _normal(nodes, features)


def make_csr_graph_with_edge_weights(
    num_nodes_default: int, avg_degree_default: int, feat_dim_default: int, *, mode: str | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Row pointers, column indices, a weight for each edge and node features."""
    row_ptr, columns, features = make_csr_graph(num_nodes_default, avg_degree_default, feat_dim_default, mode=mode)
    return row_ptr, columns, _normal(len(columns)), features


def make_csr_fused_attention_value_graph(
    num_nodes_default: int, avg_degree_default: int, feat_dim_default: int, *, mode: str | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Row pointers, column indices, a score for each edge and node values."""
    return make_csr_graph_with_edge_weights(num_nodes_default, avg_degree_default, feat_dim_default, mode=mode)


def make_csr_degree_normalized_graph(
    num_nodes_default: int, avg_degree_default: int, feat_dim_default: int, *, mode: str | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Row pointers, column indices, node features, and one more than the number of edges into each node."""
    row_ptr, columns, features = make_csr_graph(num_nodes_default, avg_degree_default, feat_dim_default, mode=mode)
    degrees = features.new_ones(len(features)).index_add_(0, columns, features.new_ones(len(columns)))
    return row_ptr, columns, features, degrees


def make_csr_multihead_spmm_graph(
    num_nodes_default: int,
    avg_degree_default: int,
    num_heads_default: int,
    head_dim_default: int,
    *,
    mode: str | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Row pointers, column indices, weights (edges, heads) and features (nodes, heads, head size)."""
    nodes = varied(num_nodes_default, "num_nodes", mode)
    heads, head_dim = sample_multihead_dims(num_heads_default, head_dim_default)
    row_ptr, edges = _rows(nodes, avg_degree_default)
    return row_ptr, _columns(nodes, edges), _normal(edges, heads), _normal(nodes, heads, head_dim)


def make_csr_scalar_edge_scores(
    num_nodes_default: int, avg_degree_default: int, *, mode: str | None = None
) -> tuple[Tensor, Tensor]:
    """Row pointers and a score for each edge."""
    row_ptr, edges = _rows(varied(num_nodes_default, "num_nodes", mode), avg_degree_default)
    return row_ptr, _normal(edges)


def make_csr_multihead_edge_scores(
    num_nodes_default: int, avg_degree_default: int, num_heads_default: int, *, mode: str | None = None
) -> tuple[Tensor, Tensor]:
    """Row pointers and scores (edges, heads)."""
    nodes, heads = varied(num_nodes_default, "num_nodes", mode), head_count(num_heads_default)
    row_ptr, edges = _rows(nodes, avg_degree_default)
    return row_ptr, _normal(edges, heads)


def _rows(nodes: int, avg_degree: int) -> tuple[Tensor, int]:
    """Row pointers and the number of edges."""
    row_ptr = csr_row_ptr_from_degrees(_degrees(nodes, avg_degree))
    return row_ptr.to(_default_device()), int(row_ptr[-1])


def _degrees(nodes: int, avg_degree: int, min_degree: int = 1, spread: int = 8) -> Tensor:
    low, high = max(min_degree, avg_degree - spread), avg_degree + spread
    degrees = torch.randint(low, high + 1, (nodes,), dtype=torch.int32, device="cpu")
    edges = sizes.hold(lambda: int(degrees.sum()))
    if nodes:  # a user's own edge count may lie outside what the bounds allow
        low, high = min(low, edges // nodes), max(high, -(-edges // nodes))
    while nodes and (missing := edges - int(degrees.sum())):
        movable = (degrees < high if missing > 0 else degrees > low).nonzero().flatten()
        degrees[movable[torch.randperm(len(movable), device="cpu")[: abs(missing)]]] += 1 if missing > 0 else -1
    return degrees


def _columns(nodes: int, edges: int) -> Tensor:
    return torch.randint(nodes, (edges,), dtype=torch.int32)


def _normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float32)


def _default_device() -> torch.device:
    return torch.empty(0).device
