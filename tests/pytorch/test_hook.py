"""lockstep.torch, beside DistributedDataParallel's own allreduce."""

import contextlib
import copy
import os
import resource
import time

import lockstep
import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch import nn
from torch.nn.parallel import DistributedDataParallel


class Net(nn.Module):
    def __init__(self, sparse=False):
        super().__init__()
        torch.manual_seed(1)
        self.table = nn.Embedding(100, 64, sparse=sparse)
        self.first, self.extra = nn.Linear(64, 131), nn.Linear(131, 131)
        self.last = nn.Linear(131, 100)

    def forward(self, ids, skip=False):
        hidden = self.first(self.table(ids)).tanh()
        logits = self.last(hidden if skip else self.extra(hidden).tanh())
        return nn.functional.cross_entropy(logits.float(), (7 * ids) % 100)


def batch(rank, step):
    return torch.randint(100, (32,), generator=torch.Generator().manual_seed(100 * step + rank))


def flat(tensors):
    return torch.cat([tensor.detach().to_dense().flatten().double() for tensor in tensors])


def wrapped(codec, net=None, seed=0, **options):
    model = DistributedDataParallel(net or Net(), **options)
    return model, codec and lockstep.torch.register(model, codec=codec, seed=seed)


def take_steps(rank, model, steps, parts=1, skips=False):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5 / parts)
    for step in steps:
        optimizer.zero_grad()
        for part in range(parts):
            with model.no_sync() if part < parts - 1 else contextlib.nullcontext():
                loss = model(batch(rank, parts * step + part), skips and (step + rank) % 3 > 0)
                loss.backward()
        optimizer.step()
    return loss.item()


def train(rank, codec, steps=4, parts=1, dtype=torch.float32, sparse=False, **options):
    model, state = wrapped(codec, Net(sparse).to(dtype), **options)
    loss = take_steps(rank, model, range(steps), parts, "find_unused_parameters" in options)
    assert not state or state.step == steps
    return flat(model.parameters()), loss


def same_on_all(results):
    assert all(torch.equal(weights, results[0][0]) for weights, _ in results)
    return results[0]


CASES = {
    "plain": {},
    "no_sync": {"parts": 3},
    "unused parameters": {"find_unused_parameters": True},
    "bucket views": {"gradient_as_bucket_view": True},
    "static graph": {"static_graph": True},
    "bf16": {"dtype": torch.bfloat16},
    "fp16": {"dtype": torch.float16},
    "float64": {"dtype": torch.float64},
    "sparse": {"sparse": True},
}


@pytest.mark.parametrize("case", CASES)
def test_fp32_follows_ddp_and_one_bit_learns(case):
    def work(rank):
        runs = ((None, 4), ("fp32", 4), ("1bit", 60))
        return [train(rank, codec, steps, **CASES[case]) for codec, steps in runs]

    theirs, exact, coarse = map(same_on_all, zip(*on_ranks(2, work), strict=True))
    step = torch.finfo(CASES[case].get("dtype", torch.float32)).eps
    torch.testing.assert_close(exact[0], theirs[0], rtol=4 * step, atol=4 * step)
    assert coarse[1] < 0.3 * theirs[1]


@pytest.mark.parametrize("ranks", [2, 3, 5])
def test_the_bits_depend_on_the_seed_and_not_on_the_buckets(ranks):
    def work(rank):
        runs = ({}, {}, {"bucket_cap_mb": 0.01}, {"gradient_as_bucket_view": True}, {"seed": 1})
        return [train(rank, "1bit", **options) for options in runs]

    first, *same, other = map(same_on_all, zip(*on_ranks(ranks, work), strict=True))
    assert all(torch.equal(first[0], weights) for weights, _ in same)
    assert not torch.equal(first[0], other[0])


def test_a_resume_gives_the_same_bits():
    def work(rank):
        model, state = wrapped("2bit", bucket_cap_mb=0.01)
        take_steps(rank, model, range(3))
        saved = copy.deepcopy((model.state_dict(), state.state_dict()))
        take_steps(rank, model, range(3, 6))
        resumed, state = wrapped("2bit")
        resumed.load_state_dict(saved[0])
        state.load_state_dict(saved[1])
        take_steps(rank, resumed, range(3, 6))
        return torch.equal(flat(model.parameters()), flat(resumed.parameters()))

    assert on_ranks(3, work) == [True] * 3


def test_small_tensors_are_exact_and_embeddings_fine():
    def work(rank):
        gradients = []
        for codec in (None, "1bit"):
            model, state = wrapped(codec)
            model(batch(rank, 0)).backward()
            gradients.append({name: each.grad for name, each in model.module.named_parameters()})
        theirs, ours = gradients
        errors = {name: float((ours[name] - it).norm() / it.norm()) for name, it in theirs.items()}
        return errors, state.bytes_sent

    errors, sent = on_ranks(2, work)[0]
    assert errors["first.bias"] == errors["last.bias"] == 0
    assert 0 < errors["table.weight"] < 0.3 < errors["first.weight"] < 1.5
    least = 100 * 64 / 2 + (64 + 131 + 100) * 131 / 8 + 4 * (131 + 131 + 100)
    assert least <= sent < 1.3 * least


def test_subgroups_train_apart():
    def work(rank):
        groups = [dist.new_group(members) for members in ([0, 2], [1, 3])]
        with pytest.raises(ValueError, match="not in the process group"):
            lockstep.torch.all_reduce(torch.ones(3), group=groups[1 - rank % 2])
        return train(rank // 2 + 2 * (rank % 2), "1bit", process_group=groups[rank % 2])

    results = on_ranks(4, work)
    even, odd = same_on_all(results[::2])[0], same_on_all(results[1::2])[0]
    assert torch.equal(even, on_ranks(2, train, "1bit")[0][0]) and not torch.equal(even, odd)


@pytest.mark.parametrize("codec", lockstep.CODECS)
def test_one_rank_s_overflow_makes_every_scaler_skip(codec):
    def work(rank):
        model, _ = wrapped(codec)
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu")
        spoiled = torch.zeros(131, 131)
        model.module.extra.weight.register_hook(lambda gradient: gradient + spoiled)
        moved = []
        for value in (float("inf"), float("nan"), 0):
            spoiled[77, 5] = value if rank == 1 else 0
            before = flat(model.parameters())
            optimizer.zero_grad()
            scaler.scale(model(batch(rank, 0))).backward()
            scaler.step(optimizer)
            scaler.update()
            moved.append(not torch.equal(before, flat(model.parameters())))
        return moved

    assert on_ranks(3, work) == [[False, False, True]] * 3


def test_the_others_raise_when_a_rank_dies():
    def work(rank):
        model, _ = wrapped("1bit", bucket_cap_mb=0.01)
        take_steps(rank, model, range(3))
        if rank == 1:
            os._exit(0)
        start = time.monotonic()
        with pytest.raises(RuntimeError):
            take_steps(rank, model, range(3))
        return time.monotonic() - start < 30

    assert on_ranks(3, work) == [True, None, True]


def test_all_reduce_is_an_unbiased_sum():
    def work(rank):
        mine = torch.randn(70, 90, generator=torch.Generator().manual_seed(rank)).T
        exact = mine.contiguous()
        dist.all_reduce(exact)
        sums = [lockstep.torch.all_reduce(mine.clone()) for _ in range(100)]
        one, mean = ((each - exact).norm() / exact.norm() for each in (sums[0], sum(sums) / 100))
        assert one < 1.5 and mean < 0.15 * one
        torch.testing.assert_close(lockstep.torch.all_reduce(mine.clone(), "fp32"), exact)
        assert lockstep.torch.all_reduce(torch.ones(1), "fp32") == 3
        assert lockstep.torch.all_reduce(torch.ones(0)).numel() == 0
        assert torch.equal(*(lockstep.torch.all_reduce(mine.clone(), key=5) for _ in range(2)))
        return sums[-1], None

    same_on_all(on_ranks(3, work))


def test_mistakes_are_named():
    def work(rank):
        with pytest.raises(TypeError, match="DistributedDataParallel or fully_shard, not a Net"):
            lockstep.torch.register(Net())
        with pytest.raises(ValueError, match="no codec '3bit'"):
            wrapped("3bit")
        with pytest.raises(ValueError, match="rank 1 has another codec"):
            wrapped(("1bit", "2bit")[rank])
        with pytest.raises(TypeError, match="sparse"):
            lockstep.torch.all_reduce(torch.eye(3).to_sparse())
        return True

    assert on_ranks(2, work) == [True, True]


@pytest.mark.parametrize("width", [5, 72, 576])
def test_rows_with_no_gradient_on_any_rank_get_none(width):
    def work(rank):
        model, _ = wrapped("2bit", nn.Embedding(1000, width))
        ids = 2 * batch(rank, 0)
        model(ids).square().sum().backward()
        return set(ids.tolist()), set(model.module.weight.grad.any(1).nonzero().flatten().tolist())

    results = on_ranks(3, work)
    assert all(moved == set().union(*(ids for ids, _ in results)) for _, moved in results)


@pytest.mark.parametrize("by_all", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_join_divides_as_ddp_does(by_all, dtype):
    def work(rank):
        weights = []
        for codec in (None, "fp32"):
            model, _ = wrapped(codec, Net().to(dtype), bucket_cap_mb=0.01)
            with model.join(divide_by_initial_world_size=by_all):
                take_steps(rank, model, range(2 + 2 * rank))
            weights.append(flat(model.parameters()))
        return weights

    for theirs, ours in on_ranks(3, work):
        torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-5)


def test_all_reduce_sums_a_small_tensor_exactly():
    values = torch.arange(4095.0).view(-1, 45) / 4
    results = on_ranks(2, lambda _: lockstep.torch.all_reduce(values.clone(), "1bit"))
    assert all(torch.equal(result, 2 * values) for result in results)


@pytest.mark.parametrize(("ranks", "dtype"), [(2, torch.float32), (3, torch.bfloat16)])
def test_the_buffers_do_not_grow_with_the_tensor(ranks, dtype):
    def work(rank):
        values = torch.full((100_000_000,), rank + 1.0, dtype=dtype)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        lockstep.torch.all_reduce(values, "fp16")
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before, values.aminmax()[:]

    for kib, ends in on_ranks(ranks, work):
        assert kib < 256 << 10 and [float(end) for end in ends] == [ranks * (ranks + 1) / 2] * 2
