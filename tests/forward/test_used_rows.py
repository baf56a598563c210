import pytest
import torch
from safetensors.torch import load_file

from quantrun.forward import tables
from quantrun.forward.tables import SentTokens, UsedRows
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
    monkeypatch.setattr(tables, "_ROWS_AT_ONCE", 7)
    model = save_model(tmp_path / "model", "llama-biased", num_hidden_layers=1)
    source = make_plan(make_job(model, tmp_path / "out")).source
    table, tokens = load_file(model / "model.safetensors")[source.embedding_tensor], [[9, 3, 9], [40, 5, 3]]
    embedding = torch.nn.Embedding(*table.shape, device="meta")
    used, held = UsedRows(embedding, WeightReader(source), [source.embedding_tensor], GPU, table.dtype), []
    embedding.register_forward_pre_hook(lambda *_: held.append(len(embedding.weight)))

    def embedded():
        used.sent = SentTokens.of(torch.tensor(tokens), GPU)
        return embedding(change(used.sent.tokens))

    with simulated_gpu() as gpu, mode():
        first, second = embedded(), embedded()
        used.release()
        third = embedded()
    assert held == [len(table) if is_whole else 4] * 3 and not any(embedding.weight.stride())
    assert not gpu.all_waits
    assert all(rows.equal(table[change(torch.tensor(tokens))]) for rows in (first, second, third))
