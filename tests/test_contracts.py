"""Python 3.12 changed what `isinstance` sees of an object. The contracts hold on every version."""

from typing import Protocol

import pytest
import torch
from torch import nn
from typing_extensions import get_protocol_members, is_protocol

from lightning_atlas import contracts, results
from lightning_atlas.contracts import AdaptsToData, FitsStatistics, HasBudget, HasKernel
from lightning_atlas.networks import WindowEncoder
from lightning_atlas.networks.foreground import Foreground

FOUND = (*vars(contracts).values(), *vars(results).values())
CONTRACTS = [kind for kind in FOUND if is_protocol(kind) and kind is not Protocol]


class Forwarding:
    def __init__(self, **members):
        self._members = members

    def __getattr__(self, name):
        if name not in self._members:
            raise AttributeError(name)
        return self._members[name]


@pytest.mark.parametrize("contract", CONTRACTS)
def test_a_wrapper_has_the_contract_of_what_it_forwards(contract):
    assert type(contract) is contracts.Contract  # Python 3.11 would pass the rest without it.
    names = sorted(get_protocol_members(contract))
    assert isinstance(Forwarding(**dict.fromkeys(names, len)), contract)
    assert not isinstance(Forwarding(**dict.fromkeys(names[1:], len)), contract)


def test_buffers_layers_and_compiled_modules_count():
    module = nn.ModuleDict({"kernel_embedding": nn.Linear(2, 2), "kernel": nn.CosineSimilarity()})
    module.kernel_has_scale = False
    assert isinstance(module, HasKernel)
    assert isinstance(Foreground((1, 4, 4)), FitsStatistics)
    assert isinstance(torch.compile(WindowEncoder(), backend="eager"), AdaptsToData)


def test_a_method_of_none_opts_out_and_a_subclass_is_an_ordinary_class():
    class Budgeted(HasBudget):
        def budget(self):
            return {}

    assert not isinstance(Forwarding(budget=None), HasBudget)
    assert isinstance(Budgeted(), HasBudget)
    assert not isinstance(Forwarding(budget=dict), Budgeted)
