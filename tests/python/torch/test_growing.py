"""Parameters that join a run: no failure at any request of that loses weights or state."""

import itertools
from contextlib import suppress

import numd.torch
import pytest
import torch
from numd._http import Transport
from numd.torch import _ownership
from twins import Trainer, assert_same, make_model

KINDS = {
    "AdamW": dict(state="blockwise8", min_8bit_size=64),
    "SparseMFAC": dict(m=3, damp=0.1, density=0.5),
}


class Outage:
    """From request number `first` on, the daemon is out of reach. That request itself may arrive,
    and then only its reply is lost."""

    def __init__(self, monkeypatch, first, arrives):
        self.struck = False
        numbers, deliver = itertools.count(), Transport._deliver

        def failing(transport, request):
            number = next(numbers)
            if number < first:
                return deliver(transport, request)
            if number == first and arrives:
                connection, response, _ = deliver(transport, request)
                response.read()
                connection.close()
            self.struck = True
            raise numd.ConnectionFailed("out of reach")

        monkeypatch.setattr(Transport, "_deliver", failing)


class Script:
    """Trains the last layer, and then the first as well, which it either adds or unfreezes."""

    def __init__(self, kind, how, options, device, **more):
        self._adds = how == "add"
        model = self._model = make_model(device)
        model[0].requires_grad_(self._adds)
        layers = [model[2]] if self._adds else [model[0], model[2]]
        groups = [{"params": layer.parameters()} for layer in layers]
        optimizer = getattr(numd.torch, kind)(groups, lr=0.01, **KINDS[kind], **options, **more)
        self.trainer = Trainer(model, optimizer)

    def grow(self):
        self._model.zero_grad()
        if self._adds:
            self.trainer.optimizer.add_param_group({"params": self._model[0].parameters()})
        else:
            self._model.requires_grad_(True)
            self.trainer.train([2])

    def finish(self):
        trainer = self.trainer.train(range(self.trainer.optimizer.steps, 5))
        return trainer.weights, trainer.optimizer.state_dict()["state"]


@pytest.mark.parametrize("dies", [False, True])
@pytest.mark.parametrize("arrives", [False, True])
@pytest.mark.parametrize("how", ["add", "thaw"])
@pytest.mark.parametrize("kind", KINDS)
def test_an_outage_at_any_request_loses_nothing(options, device, kind, how, arrives, dies):
    def begun():
        script = Script(kind, how, options, device, resume=False)
        script.trainer.train(range(2))
        return script

    undisturbed = begun()
    undisturbed.grow()
    expected = undisturbed.finish()

    for first in itertools.count():
        script = begun()
        with pytest.MonkeyPatch.context() as monkeypatch:
            outage = Outage(monkeypatch, first, arrives)
            with suppress(numd.ConnectionFailed):
                script.grow()
        if not outage.struck:
            break
        if dies:
            _ownership._owners.clear()
            script = Script(kind, how, options, device)
        if script.trainer.optimizer.steps == 2:
            script.grow()
        script.trainer.model.requires_grad_(True)
        assert_same(script.finish(), expected)
    assert first >= 3


def test_a_group_whose_reply_was_lost_must_be_added_again(options, device, monkeypatch):
    set_groups = numd.Optimizer.set_groups

    def unanswered(remote, groups):
        monkeypatch.setattr(numd.Optimizer, "set_groups", set_groups)
        set_groups(remote, groups)
        raise numd.ConnectionFailed("out of reach")

    script = Script("AdamW", "add", options, device)
    before = script.trainer.train(range(2)).weights
    monkeypatch.setattr(numd.Optimizer, "set_groups", unanswered)
    with pytest.raises(numd.ConnectionFailed):
        script.grow()
    with pytest.raises(numd.Conflict, match="repeat that call"):
        script.trainer.train([2])
    assert_same(script.trainer.weights, before)
    script.grow()
    assert script.trainer.train([2]).optimizer.steps == 3


def test_the_state_stays_in_the_daemon(relayed, relay, device):
    script = Script("AdamW", "add", dict(client=relayed, name="run"), device)
    script.trainer.train(range(2))
    script.grow()
    assert (relay.count("/groups"), relay.count("/state")) == (1, 0)


def test_state_that_was_loaded_is_not_given_up_to_make_room(start_daemon, device):
    options = dict(client=start_daemon("--memory", "88MiB").client(), name="run")
    param = torch.zeros(2048, 2048, device=device)
    optimizer = numd.torch.AdamW([param], **options)
    saved = optimizer.state_dict()
    ones = torch.ones(param.shape)
    saved["state"] = {0: dict(step=torch.tensor(0.0), exp_avg=ones, exp_avg_sq=ones)}
    optimizer.load_state_dict(saved)
    with pytest.raises(numd.QuotaExceeded):
        optimizer.load_state_dict(saved)
    assert_same(optimizer.state_dict()["state"][0]["exp_avg"], ones)
