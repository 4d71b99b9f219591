"""From which release of onnxruntime 1.x a form runs rightly. `tests/runtimes` checks each."""

# Any newer one needs at least the last.
OPSETS = {22: 21, 23: 23, 24: 24, 26: 25, 27: 32}
IR_VERSIONS = {11: 23, 12: 24, 14: 32}

SHARED_BIAS = 22  # one for all heads, in MultiHeadAttention; 1.21.0 still misreads it
BLOCKS_OF_8_BITS = 22  # MatMulNBits
BLOCK_LOOKUP = 23  # GatherBlockQuantized, on MatMulNBits' layout
MODERN_OPSET = 24  # all of opset 23: 1.23 lacks its QuantizeLinear, and misreads grouped keys
EXPERTS = 25  # MoE, and QMoE at any width
LINEAR_ATTENTION = 26
CAP_BEFORE_MASK = 27  # in Attention
INT8_EXPERTS = 31  # QMoE's accuracy_level
