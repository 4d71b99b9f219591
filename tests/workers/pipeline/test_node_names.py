import onnx_ir as ir
import pytest

from onnxkiln_workers.passes.attention.candidates import already_fused
from tests.checkpoints import optimized
from tests.zoo import save_model

ANY_ACCURACY = {"top_token_agreement": 0, "kl_divergence": 9, "text_agreement": 0}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("bert", {}),  # Its attention runs row by row, inside branches.
        pytest.param("bart", {"target": "onnx"}, marks=pytest.mark.wide),
        pytest.param(
            "llama",
            {"target": "genai", "precision": "int4", "accuracy": ANY_ACCURACY},
            marks=pytest.mark.wide,
        ),
    ],
)
def test_a_search_for_a_block_finds_what_it_became(name, options, tmp_path):
    source = save_model(name, tmp_path / "source")
    folder, report = optimized(source, tmp_path, benchmark=False, **options)

    for graph in report.graphs:
        model = ir.load(folder / graph.file)
        nodes = list(model.graph.all_nodes())
        assert graph.attention
        # Were the artifact given as a source, it would have as many blocks.
        assert len(already_fused(model)) == sum(block.fused for block in graph.attention)
        for block in graph.attention:
            found = {node.op_type for node in nodes if node.name.startswith(f"{block.name}/")}
            assert (block.operator or "Softmax").rpartition(".")[2] in found, block.name
            if block.branch is None:  # A viewer searches only the graph that it shows.
                assert any(node.name.startswith(f"{block.name}/") for node in model.graph)
        products = [node.name for node in nodes if node.op_type == "MatMulNBits"]
        assert all("/MatMul/" in each for each in products)
