"""The layers' maths as functions of tensors."""

from ordpool_keras.ops.pooling import global_ordinal_pool, k_max_pool, ordinal_pool, top_k_means
from ordpool_keras.ops.routing import combine_branches, route_weakest, weakness

__all__ = [
    "combine_branches",
    "global_ordinal_pool",
    "k_max_pool",
    "ordinal_pool",
    "route_weakest",
    "top_k_means",
    "weakness",
]
