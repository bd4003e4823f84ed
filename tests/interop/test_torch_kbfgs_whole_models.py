"""K-BFGS on models that have more than linear layers, whose other parameters Adam steps."""

import copy
from functools import partial

import pytest

import fastopt
from tests.kbfgs.kbfgs_support import frozen
from tests.support.optional import need

torch = need("torch")
nn, KBFGS = torch.nn, need("fastopt.interop.torch").KBFGS


class Doubled(nn.Linear):
    def forward(self, input):
        return 2 * super().forward(input)


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(5, 4), nn.Linear(4, 5)
        self.head.weight = self.embedding.weight
        self.block = nn.TransformerEncoderLayer(4, 2, 6, dropout=0.0)
        self.doubled, self.repeated = Doubled(4, 4), nn.Linear(4, 4)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
        self.double()

    def forward(self, tokens):
        hidden = self.normed(self.doubled(self.block(self.embedding(tokens))))
        return self.head(self.repeated(self.repeated(hidden)))


def descend(model, inputs, targets):
    model.zero_grad()
    loss = nn.functional.cross_entropy(model(inputs), targets)
    loss.backward()
    return loss


def next_token(model):
    return descend(model, torch.arange(5), torch.arange(5).roll(1))


def optimizer_of(model):
    return KBFGS(model, lr=0.05, adam_lr=0.01, adam_params=model.repeated.parameters())


def test_adam_steps_all_but_the_plain_linear_layers_by_the_first_passs_gradients():
    model, twin = LanguageModel(), LanguageModel()
    optimizer = optimizer_of(model)
    assert list(optimizer.counts) == ["block.linear1", "block.linear2"]
    others = [p for name, p in twin.named_parameters() if "block.linear" not in name]
    adam = torch.optim.Adam(others, lr=0.01)
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(it, 0.5) for it in (optimizer, adam)]
    for _ in range(3):
        twin.load_state_dict(model.state_dict())
        next_token(twin)
        adam.step()
        optimizer.step(partial(next_token, model))
        torch.testing.assert_close(optimizer.param_groups[1]["params"], others, rtol=0, atol=1e-9)
        assert not model.block.linear1.weight.equal(twin.block.linear1.weight)
        for scheduler in schedulers:
            scheduler.step()


class SharedDecoder(nn.Module):
    """It uses one layer's weight, and not its bias, without calling the layer."""

    def __init__(self, normed):
        super().__init__()
        torch.manual_seed(0)
        self.encoder, self.decoder = nn.Linear(5, 4), nn.Linear(4, 5)
        self.norm = nn.LayerNorm(4, elementwise_affine=normed)

    def forward(self, tokens):
        return self.norm(self.encoder(torch.eye(5)[tokens])) @ self.decoder.weight.T


@pytest.mark.parametrize("normed", [False, True], ids=["one group", "two groups"])
def test_adam_steps_a_layer_whose_weight_is_used_directly(normed, tmp_path):
    model, twin = SharedDecoder(normed), SharedDecoder(normed)
    optimizer = KBFGS(model, lr=0.05, adam_lr=0.01)
    told = KBFGS(twin, lr=0.05, adam_lr=0.01, adam_params=twin.decoder.parameters())
    for step in range(4):
        if step == 2:
            fastopt.save_state(tmp_path / "state", optimizer.state_dict())
            optimizer = KBFGS(model, lr=1.0)
            optimizer.load_state_dict(fastopt.load_state(tmp_path / "state"))
        optimizer.step(partial(next_token, model))
        told.step(partial(next_token, twin))
    assert frozen(list(model.parameters())) == frozen(list(twin.parameters()))
    assert [counts.steps for counts in optimizer.counts.values()] == [4, 0]

    saved = optimizer.state_dict()
    saved["state"][2] = {key: saved["state"][2][key] for key in ("step", "curvature")}
    with pytest.raises(ValueError, match="its moments were not loaded"):
        optimizer.load_state_dict(saved)


def test_a_layer_that_is_called_twice_is_told_where_to_go():
    with pytest.raises(ValueError, match=r"'repeated' is used twice.*adam_params"):
        KBFGS(model := LanguageModel(), lr=0.1).step(partial(next_token, model))


@pytest.mark.parametrize("fault", ["Adam's gradient", "the second pass"])
def test_a_refused_step_moves_neither_part(fault):
    model, losses = LanguageModel(), iter([1.0, torch.nan if fault == "the second pass" else 1.0])
    optimizer = optimizer_of(model)
    optimizer.step(partial(next_token, model))
    before = frozen([list(model.parameters()), optimizer.state_dict()])

    def closure():
        loss = next_token(model)
        model.head.bias.grad[0] = torch.inf if fault == "Adam's gradient" else 0
        return loss * next(losses)

    with pytest.raises(FloatingPointError, match="unchanged"):
        optimizer.step(closure)
    assert frozen([list(model.parameters()), optimizer.state_dict()]) == before


def test_adam_steps_alone_when_no_linear_layer_gets_a_gradient():
    outside = torch.zeros(1, requires_grad=True)
    optimizer = KBFGS(nn.Linear(1, 1), lr=0.1, adam_lr=0.5, adam_params=[outside])
    optimizer.step(lambda: outside.sum().backward() or 0.0)
    assert outside.item() == pytest.approx(-0.5)


def test_clearing_the_state_starts_afresh():
    optimizer = optimizer_of(model := LanguageModel())
    optimizer.step(partial(next_token, model))
    optimizer.state.clear()
    fresh = optimizer_of(twin := copy.deepcopy(model))
    optimizer.step(partial(next_token, model))
    fresh.step(partial(next_token, twin))
    assert frozen(list(model.parameters())) == frozen(list(twin.parameters()))


def test_a_small_cnn_trains_further_than_with_adam_at_the_same_rate():
    need("sklearn")
    losses = need("examples.kbfgs_cnn").final_losses(epochs=4)
    assert losses["K-BFGS"] < min(losses["Adam"], losses["K-BFGS, linear layers alone"] / 2)
