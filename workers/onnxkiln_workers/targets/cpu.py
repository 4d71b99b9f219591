"""onnxruntime on a CPU."""

from onnxkiln_workers.targets.target import Target

CPU = Target(
    provider="cpu",
    name="onnxruntime",
    oldest_release=20,
    max_opset=23,
    old_opsets_only=frozenset(
        "Bernoulli GlobalLpPool MaxRoiPool Multinomial RandomNormal RandomNormalLike RandomUniform "
        "RandomUniformLike RoiAlign".split()
    ),
    has_slow_skip_norm=True,  # seven times slower than the pair
    prefers_standard_attention=True,  # up to a tenth faster
    prefers_key_mask=True,
    attends_by_row=True,
    rescores_head=True,
    precisions=("fp32", "int8"),  # A CPU computes fp16 in fp32.
)
