"""Neither a failure nor the opening may tell the server of a row."""

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from fedpareto.core.protocol import messages
from fedpareto.privacy.dp.noise import SecretNoise
from fedpareto.privacy.guard import Guard
from tests.privacy.jobs import NOISY, last, private, recorded
from tests.privacy.test_own_private import NOISY as OWN_NOISY
from tests.problems import flat, train
from tests.sites import ask


@pytest.mark.parametrize(
    "more", [{"baselines": ["constant", "alone"]}, {"personal": {"kind": "offsets"}}]
)
def test_a_final_model_that_overflows_on_some_rows_gets_the_usual_answer(more):
    sites, passed = recorded(private(NOISY, **more))
    finish = last(passed, messages.Finish)
    huge = finish.model_copy(update={"parameters": finish.parameters.sign() * 1e30})
    assert ask(sites["a"], huge) == ask(sites["a"], finish)
    sites["a"].write_scores()


def test_a_row_on_which_own_code_raises_counts_as_zero(monkeypatch, caplog):
    monkeypatch.setattr(SecretNoise, "release", lambda self, total, deviation: total)
    model, x = nn.Linear(2, 1), torch.rand(200, 2)

    def trained(rows):
        def loss(output, batch):
            if len(output) == 1 and (batch[0] > 5).any():  # trials at the opening take several
                raise ValueError("a row of its own")
            return output.square().mean()

        data = {"p": TensorDataset(rows)}
        settings = {"rounds": 1, "local": {"steps": 1}, "privacy": OWN_NOISY}
        return flat(train(model=model, data=data, objectives={"a": loss}, **settings).model)

    with_row = trained(torch.cat([x, torch.full((1, 2), 9.0)]))
    assert "a row of its own" in caplog.text
    torch.testing.assert_close(with_row, trained(x))


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(3, 1), nn.Linear(3, 1)

    def forward(self, x):
        return torch.stack([(self.up if row[0, 0] > 0 else self.down)(row.mean(0)) for row in x])


def test_the_opening_tells_nothing_of_a_ragged_first_item(monkeypatch):
    told, answer = [], Guard.answer
    monkeypatch.setattr(Guard, "answer", lambda *given: told.append(answer(*given)) or told[-1])

    def opening(items):
        told.clear()
        train(
            rounds=1,
            model=Branching(),
            data={"p": items, "collate": lambda items: [nn.utils.rnn.pad_sequence(items, True)]},
            objectives={"a": lambda output, batch: output.square().mean()},
            privacy=OWN_NOISY,
        )
        return [
            reply for reply in told if isinstance(reply, messages.Description | messages.Joined)
        ]

    items = [-torch.ones(4, 3)] * 12
    assert opening(items) == opening([torch.ones(17, 3), *items]) != []
