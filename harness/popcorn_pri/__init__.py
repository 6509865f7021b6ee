"""The input helpers that problems in the PopcornBench dialect use as a global.

Sizes are drawn on the CPU from torch's global generator, and tensors are made on the default device.
"""

from harness.popcorn_pri.dimensions import jitter_int, sample_input_mode, sample_multihead_dims, trial_dim, trial_int
from harness.popcorn_pri.experts import moe_combine_inputs, moe_dispatch_inputs
from harness.popcorn_pri.graphs import (
    csr_row_ptr_from_degrees,
    make_csr_degree_normalized_graph,
    make_csr_fused_attention_value_graph,
    make_csr_graph,
    make_csr_graph_with_edge_weights,
    make_csr_multihead_edge_scores,
    make_csr_multihead_spmm_graph,
    make_csr_scalar_edge_scores,
    random_csr_row_ptr,
    random_node_degrees,
)

__all__ = [
    "csr_row_ptr_from_degrees",
    "jitter_int",
    "make_csr_degree_normalized_graph",
    "make_csr_fused_attention_value_graph",
    "make_csr_graph",
    "make_csr_graph_with_edge_weights",
    "make_csr_multihead_edge_scores",
    "make_csr_multihead_spmm_graph",
    "make_csr_scalar_edge_scores",
    "moe_combine_inputs",
    "moe_dispatch_inputs",
    "random_csr_row_ptr",
    "random_node_degrees",
    "sample_input_mode",
    "sample_multihead_dims",
    "trial_dim",
    "trial_int",
]
