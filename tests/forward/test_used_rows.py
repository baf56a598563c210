import pytest
import torch
from safetensors.torch import load_file

from quantrun.forward import embedding as embedding_module
from quantrun.forward.embedding import UsedRows
from quantrun.models.weights import WeightReader
from quantrun.plan.plan import make_plan
from tests.support.jobs import make_job
from tests.support.models import save_model
from tests.support.simulated_gpu import GPU, simulated_gpu


@pytest.mark.parametrize(
    ("change", "is_whole"),
    [
        pytest.param(lambda ids: ids, False, id="as given"),
        pytest.param(lambda ids: ids.view(-1)[1:], False, id="a view"),
        pytest.param(lambda ids: ids + 1, True, id="other ids"),
        pytest.param(lambda ids: ids.add_(1), True, id="changed in place"),
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_rows_are_those_of_whatever_ids_the_model_embeds(change, is_whole, mode, tmp_path, monkeypatch):
    monkeypatch.setattr(embedding_module, "_ROWS_AT_ONCE", 7)
    model = save_model(tmp_path / "model", "llama-biased", num_hidden_layers=1)
    source = make_plan(make_job(model, tmp_path / "out")).source
    table, tokens = load_file(model / "model.safetensors")[source.embedding_tensor], [[9, 3, 9], [40, 5, 3]]
    embedding = torch.nn.Embedding(*table.shape, device="meta")
    used = UsedRows(embedding, WeightReader(source), source.embedding_tensor, GPU, table.dtype)
    with simulated_gpu() as gpu, mode():
        first, second = (embedding(change(used.send(torch.tensor(tokens)))) for _ in range(2))
        assert len(embedding.weight) == (len(table) if is_whole else 4)
        used.release()
        assert embedding.weight.is_meta
        third = embedding(change(used.send(torch.tensor(tokens))))
    assert not gpu.all_waits
    assert all(rows.equal(table[change(torch.tensor(tokens))]) for rows in (first, second, third))
