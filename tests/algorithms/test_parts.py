"""Fused matrices train as their parts would."""

import pytest

import fusestep
from tests.support import oracles
from tests.support.table import assert_moved_alike, give_gradients, make_params, train, twins


@pytest.mark.parametrize("optimizer_class", [fusestep.Muon, fusestep.NorMuon])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("stack", "split"), [((), None), ((), 3), ((), (32, 8, 8)), ((2,), 2), ((2,), (40, 8))])
def test_parts_train_as_separate_parameters(optimizer_class, transposed, stack, split, native):
    def pieces(tensor):
        tensor = (tensor.mT if transposed else tensor).detach().cpu().double().reshape(-1, 48, 20)
        return [
            part for matrix in tensor for part in matrix.split(split if type(split) is tuple else 48 // (split or 1))
        ]

    (fused,) = make_params([(*stack, 20, 48) if transposed else (*stack, 48, 20)], native.device)
    exact, start = twins(pieces(fused)), twins(pieces(fused))
    ours = optimizer_class([{"params": [fused], "split": split, "transposed": transposed, "matrices": "stack"}], lr=0.1)
    oracle = getattr(oracles, optimizer_class.__name__)(exact, lr=0.1)
    for step in range(3):
        give_gradients(step, [fused])
        fused.grad[..., :8, :8] *= 5
        for param, grad in zip(exact, pieces(fused.grad), strict=True):
            param.grad = grad
        ours.step()
        oracle.step()
    assert_moved_alike(pieces(fused), exact, start, 0.04)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"split": 5}, "split=5 does not fit its 12 rows"),
        ({"split": (6, 6), "transposed": True}, "does not fit its 8 columns"),
        ({"split": 0}, "Invalid split"),
        ({"split": (6.0, 6)}, "Invalid split"),
    ],
)
def test_a_split_that_does_not_fit_is_refused(keys, message):
    with pytest.raises(ValueError, match=message):
        fusestep.Muon([{"params": make_params([(12, 8)]), **keys}])
    ours = fusestep.Muon(make_params([(12, 8)]))
    ours.param_groups[0].update(keys)
    with pytest.raises(ValueError, match=message):
        train(ours)
