"""lockstep.torch.LocalSteps, against DiLoCo written with torch.optim."""

import copy
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from itertools import pairwise

import lockstep
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from launch import PROGRAM, ROOT, long, wait_until
from lockstep.torch import LocalSteps
from ranks import on_ranks
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

STEPS = 14


class Network(nn.Module):
    def __init__(self, norm=nn.BatchNorm1d):
        super().__init__()
        self.table = nn.Embedding(101, 64)
        self.body = nn.Sequential(nn.Linear(64, 67), norm(67), nn.Tanh(), nn.Linear(67, 64))
        self.head = nn.Linear(64, 101, bias=False)
        self.head.weight = self.table.weight
        self.register_buffer("mask", torch.full((3, 3), -torch.inf).triu(1))
        drawn = torch.Generator().manual_seed(0)
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.1, generator=drawn)

    def forward(self, tokens):
        return nn.functional.cross_entropy(self.head(self.body(self.table(tokens))), tokens // 2)


def batch(worker, step):
    return torch.randint(101, (16,), generator=torch.Generator().manual_seed(100 * step + worker))


def sgd(model):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1, 0.8)


def take_step(model, optimizer, tokens):
    optimizer.zero_grad()
    model(tokens).backward()
    optimizer.step()


def weights_of(model):
    return {
        name: (value.full_tensor() if isinstance(value, DTensor) else value).clone()
        for name, value in model.state_dict().items()
        if value.is_floating_point()
    }


def assert_equal(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)


def diloco(shares, delay, norm=nn.BatchNorm1d):
    shared, workers = Network(norm), [Network(norm) for _ in shares]
    inner = [sgd(worker) for worker in workers]
    outer = torch.optim.SGD(shared.parameters(), 0.7, 0.9, nesterov=True)
    sent = []

    def tensors(model):
        return [*model.parameters(), *(b for n, b in model.named_buffers() if "running" in n)]

    @torch.no_grad()
    def merge():
        for worker, then in zip(workers, sent, strict=False):
            for own, old, new in zip(tensors(worker), then, tensors(shared), strict=True):
                own += new - old
        sent.clear()

    for step in range(1, STEPS + 1):
        for number, worker in enumerate(workers):
            take_step(worker, inner[number], batch(number, step))
        if step % 4 == 0 or step == STEPS:
            merge()
            sent += [[one.detach().clone() for one in tensors(worker)] for worker in workers]
            for value, *theirs in zip(tensors(shared), *sent, strict=True):
                mean = sum(s * one for s, one in zip(shares, theirs, strict=True)) / sum(shares)
                if value.requires_grad:
                    value.grad = value.detach() - mean
                else:
                    value.copy_(mean)
            outer.step()
        if step % 4 == delay:
            merge()
    return weights_of(shared)


EXACT = {"every": 4, "codec": "fp32", "outer_lr": 0.7, "outer_momentum": 0.9}


def train(worker, steps=STEPS, model=None, visit=None, **options):
    model = model or Network()
    optimizer = sgd(model)
    local = LocalSteps(model, optimizer, **{"every": 4, "wait": 20} | options)
    while local.step < steps:
        take_step(model, optimizer, batch(worker, local.step + 1))
        if visit:
            visit(model, optimizer, local)
    local.finish()
    return weights_of(getattr(model, "module", model))


def at_sites(count, work):
    with ThreadPoolExecutor(count) as pool:
        results = list(pool.map(work, range(count)))
    for result in results:
        assert_equal(result, results[0])
    return results[0]


@pytest.mark.parametrize("delay", [0, 3])
def test_sites_take_dilocos_steps(tmp_path, delay):
    ours = at_sites(
        2, lambda site: train(site, store=tmp_path, sites=[1, 3], site=site, delay=delay, **EXACT)
    )
    torch.testing.assert_close(ours, diloco([1, 3], delay), rtol=0, atol=1e-5)


@pytest.mark.parametrize("codec", ["2bit", "sparse"])
def test_ranks_have_the_bits_of_sites_and_a_replay_has_them_too(tmp_path, codec):
    options = {"codec": codec, "delay": 1}
    ranks = on_ranks(3, lambda rank: train(rank, STEPS + 3 * rank, **options))
    store = tmp_path / "store"
    sites = at_sites(3, lambda k: train(k, STEPS + 3 * k, store=store, sites=3, site=k, **options))
    for weights in ranks:
        assert_equal(weights, sites)
    first = Network()
    del first.mask
    safetensors.torch.save_model(first, tmp_path / "first.safetensors")
    words = ["replay", store, "--init", "first.safetensors", "--out", "last.safetensors"]
    subprocess.run([PROGRAM, *words], cwd=tmp_path, check=True)
    first.load_state_dict(safetensors.torch.load_file(tmp_path / "last.safetensors"))
    assert_equal(weights_of(first) | {"mask": sites["mask"]}, sites)


@pytest.mark.parametrize("has_store", [False, True])
def test_workers_may_be_under_ddp_or_fsdp2(tmp_path, has_store):
    def work(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("worker", "shard"))["shard"]
        model = Network(nn.LayerNorm)
        if rank < 2:
            model = DistributedDataParallel(model, process_group=mesh.get_group())
        else:
            fully_shard(model.body, mesh=mesh)
            fully_shard(model, mesh=mesh)

        def look(model, _, local):
            with local.shared_weights(), torch.no_grad():
                model(batch(0, 0))

        site = {"store": tmp_path, "sites": 2, "site": rank // 2} if has_store else {}
        return train(rank // 2, model=model, visit=look, delay=2, **EXACT | site)

    results = on_ranks(4, work)
    for weights in results:
        assert_equal(weights, results[0])
    torch.testing.assert_close(results[0], diloco([1, 1], 2, nn.LayerNorm), rtol=0, atol=1e-5)


def test_a_resume_from_any_step_gives_the_same_bits(tmp_path):
    options = {"sites": 2, "codec": "sparse", "delay": 3, "wait": 20, "every": 4}
    saved = []

    def save(*parts):
        saved.append(copy.deepcopy([part.state_dict() for part in parts]))

    def work(site):
        # The first states are saved while their round is open.
        wait_until(lambda: site == 0 or len(saved) > 3)
        return train(site, store=tmp_path, site=site, visit=None if site else save, **options)

    whole = at_sites(2, work)
    assert_equal(whole, at_sites(2, lambda k: train(k, store=tmp_path / "b", site=k, **options)))
    assert saved[3][2]["outcome"]["round"] == 0
    for states in saved:
        model = Network()
        optimizer = sgd(model)
        local = LocalSteps(model, optimizer, store=tmp_path, site=0, **options)
        for part, state in zip((model, optimizer, local), copy.deepcopy(states), strict=True):
            part.load_state_dict(state)
        while local.step < STEPS:
            take_step(model, optimizer, batch(0, local.step + 1))
        local.finish()
        assert_equal(weights_of(model), whole)


@pytest.mark.parametrize("steps_left", [0, 1])
@pytest.mark.parametrize("step", [2, 4, 7])
def test_a_resume_that_forgets_the_model_is_refused(step, steps_left):
    saved = []
    train(0, step, visit=lambda *parts: saved.append(copy.deepcopy(parts[2].state_dict())))
    model = Network()
    optimizer = sgd(model)
    local = LocalSteps(model, optimizer, 4)
    local.load_state_dict(saved[-1])
    with pytest.raises(lockstep.LockstepError, match="the model has its first weights"):
        take_step(model, optimizer, batch(0, 0)) if steps_left else local.finish()


def test_a_site_resumes_from_a_distributed_checkpoint_inside_a_round(tmp_path):
    def work(rank):
        def build():
            model = Network(nn.LayerNorm)
            return fully_shard(model), sgd(model)

        def save(model, optimizer, local):
            if local.step == 4:
                state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
                dcp.save(state | {"local": local}, checkpoint_id=tmp_path / "saved")

        site = {"store": tmp_path / "store", "sites": 1, "site": 0}
        whole = train(rank, model=build()[0], visit=save, **site)
        model, optimizer = build()
        local = LocalSteps(model, optimizer, 4, **site)
        state = dict(zip("mo", get_state_dict(model, optimizer), strict=True)) | {"local": local}
        dcp.load(state, checkpoint_id=tmp_path / "saved")
        set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
        while local.step < STEPS:
            take_step(model, optimizer, batch(rank, local.step + 1))
        local.finish()
        assert_equal(weights_of(model), whole)

        other = LocalSteps(model := Network(), sgd(model))
        states = [other.state_dict()]
        dist.broadcast_object_list(states)
        with pytest.raises(ValueError, match="worker=0") if rank else nullcontext():
            other.load_state_dict(states[0])

    on_ranks(2, work)


def test_the_shared_weights_are_the_same_everywhere_and_looking_changes_no_bit(tmp_path):
    seen = [[], []]

    def work(site):
        def look(model, _, local):
            with local.shared_weights():
                seen[site].append(weights_of(model))

        return train(site, store=tmp_path / "a", sites=2, site=site, visit=look)

    plain = at_sites(2, lambda site: train(site, store=tmp_path / "b", sites=2, site=site))
    assert_equal(at_sites(2, work), plain)
    assert_equal(seen[0], seen[1])
    moves = [not torch.equal(a["head.weight"], b["head.weight"]) for a, b in pairwise(seen[0])]
    assert [step for step, moved in enumerate(moves, 2) if moved] == [4, 8, 12]


def test_only_an_adapter_in_bf16_travels_and_another_base_is_refused(tmp_path):
    import peft

    def adapted(shift=0):
        torch.manual_seed(0)
        base = Network(nn.LayerNorm).bfloat16()
        base.body[0].bias.data += shift
        config = peft.LoraConfig(r=2, target_modules=["0"])
        return peft.get_peft_model(base, config, autocast_adapter_dtype=False)

    models = [adapted(), adapted()]
    weights = at_sites(2, lambda k: train(k, model=models[k], store=tmp_path, sites=2, site=k))
    assert weights["base_model.model.body.0.lora_B.default.weight"].any()
    assert (tmp_path / "rounds/1/site-0").stat().st_size < 4 * 2 * (64 + 67) + 300
    with pytest.raises(
        lockstep.LockstepError, match=r"the frozen tensor \S+body.0.base_layer.bias"
    ):
        train(1, model=adapted(1), store=tmp_path, sites=2, site=1)


def test_a_scaler_accumulation_a_scheduler_and_two_optimizers_count_real_steps():
    model = Network()
    matrices = [p for p in model.parameters() if p.dim() == 2]
    vectors = [p for p in model.parameters() if p.dim() == 1]
    optimizers = [torch.optim.Muon(matrices), torch.optim.AdamW(vectors)]
    local = LocalSteps(torch.compile(model, backend="eager"), optimizers, every=2)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizers[1], 1)
    scaler = torch.amp.GradScaler("cpu")
    for step in range(5):
        model.zero_grad()
        for part in range(2):
            scaler.scale(model(batch(part, step)) * (torch.inf if step == 1 else 1)).backward()
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
        scheduler.step()
    assert (local.step, local.round) == (4, 2)


def test_what_differs_is_refused_by_name(tmp_path):
    def other_weights():
        model = Network()
        model.body[3].bias.data += 1
        return model

    site = {"store": tmp_path, "sites": 2}
    with pytest.raises(lockstep.AbsentError, match="round 1 in .* still waits for site 1"):
        train(0, site=0, wait=0.1, **site)
    for options, cause in (
        ({"model": other_weights()}, "the first weights of body.3.bias differ"),
        ({"model": Network(nn.LayerNorm)}, "body.1.running_mean is trained only there"),
        ({"every": 5}, "every is 4 there and 5 here"),
        ({"codec": "1bit"}, "the codec is 2bit there and 1bit here"),
        ({"site": 0}, "an earlier run has used the store.* give take_over=True"),
    ):
        with pytest.raises(lockstep.LockstepError, match=cause):
            train(1, **site | {"site": 1} | options)

    def work(rank):
        with pytest.raises(lockstep.LockstepError, match="first weights of body.3.bias differ"):
            train(rank, model=other_weights() if rank else None)

    on_ranks(2, work)


def test_what_would_drift_apart_in_silence_is_refused():
    model = Network()
    model.body[0].requires_grad_(False)
    with pytest.raises(lockstep.LockstepError, match="body.0.weight was frozen"):
        train(0, model=model, visit=lambda *_: model.requires_grad_())
    with pytest.raises(lockstep.LockstepError, match="table.weight was added or replaced"):
        train(
            0, model=model, visit=lambda *_: model.load_state_dict(weights_of(model), False, True)
        )
    model = Network()
    model.register_buffer("codes", torch.zeros(300, 300))
    with pytest.raises(lockstep.LockstepError, match="the buffer codes changes"):
        train(0, model=model, visit=lambda *_: model.codes.add_(1))
    train(0, model=model, visit=lambda *_: model.codes.add_(1), buffers=["codes"])


def test_a_lost_worker_raises_an_error_that_names_it():
    def work(rank):
        def leave(model, optimizer, local):
            if rank == 1 and local.step == 6:
                os._exit(0)

        with pytest.raises(lockstep.AbsentError, match=r"worker 1 \(rank 1\) is lost"):
            train(rank, visit=leave)
        return True

    assert on_ranks(2, work) == [True, None]


def test_a_site_that_has_given_up_can_save_and_go_on_later(tmp_path):
    options = {"sites": 2, "every": 4}
    whole = at_sites(2, lambda site: train(site, store=tmp_path / "whole", site=site, **options))
    saved, ends = [None, None], {}
    for turn in range(8):
        site, model = turn % 2, Network()
        optimizer = sgd(model)
        local = LocalSteps(model, optimizer, store=tmp_path, site=site, wait=0.05, **options)
        parts = model, optimizer, local
        try:
            for part, state in zip(parts, saved[site] or (), strict=False):
                part.load_state_dict(state)
            while local.step < STEPS:
                take_step(model, optimizer, batch(site, local.step + 1))
            local.finish()
            ends[site] = weights_of(model)
        except lockstep.AbsentError:
            pass
        saved[site] = [part.state_dict() for part in parts]
    assert_equal(ends, {0: whole, 1: whole})


def test_a_late_site_catches_up_under_min_sites(tmp_path):
    options = {"store": tmp_path, "sites": 2, "min_sites": 1, "wait": 0.05}
    assert_equal(train(0, site=0, **options), train(1, site=1, **options))


def test_the_fsdp2_hook_averages_across_replicas():
    def work(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
        results = []
        for codec in ("fp32", "4bit"):
            model = Network(nn.LayerNorm)
            model.head.weight.data += rank // 2
            for part in (model.body, model):
                fully_shard(part, mesh=mesh["shard"])
            state = lockstep.torch.register(model, codec, group=mesh["replicate"].get_group())
            optimizer = sgd(model)
            for step in range(3):
                take_step(model, optimizer, batch(rank, step))
            results.append((weights_of(model), state.step, state.bytes_sent))
        fully_shard(model := Network(), mesh=mesh)
        with pytest.raises(ValueError, match="reduces across replicas itself"):
            lockstep.torch.register(model, group=dist.group.WORLD)
        return results

    results = on_ranks(4, work)
    model = Network(nn.LayerNorm)
    optimizer = sgd(model)
    for step in range(3):
        take_step(model, optimizer, torch.cat([batch(rank, step) for rank in range(4)]))
    (exact, steps, all_bytes), (coded, _, few_bytes) = results[0]
    assert_equal(results[3][1][0], coded)
    assert steps == 3 and few_bytes < all_bytes / 5
    torch.testing.assert_close(exact, weights_of(model), rtol=0, atol=1e-6)
    torch.testing.assert_close(coded, exact, rtol=0, atol=0.01)


@pytest.mark.parametrize(
    "script",
    [
        "examples/pytorch/two_sites.py",
        "tests/pytorch/site_of_trainer.py",
        pytest.param("tests/pytorch/site_of_lightning.py", marks=long),
    ],
)
def test_a_process_that_is_killed_and_started_again_ends_with_the_same_weights(tmp_path, script):
    def start(site, folder):
        folder.mkdir(exist_ok=True)
        words = [sys.executable, ROOT / script, tmp_path / "store", str(site), "130"]
        return subprocess.Popen(words, cwd=folder, stdout=subprocess.PIPE, text=True)

    def result(process):
        text = process.communicate(timeout=300)[0]
        assert process.returncode == 0
        return re.search("the weights sum to (.*)", text)[1]

    other, victim = start(1, tmp_path), start(0, tmp_path)
    try:
        wait_until((tmp_path / "store/rounds/4/site-0").exists, 120)
        victim.kill()
        assert victim.wait() != 0
        # A start from scratch is refused if any update in the store is not what it computes.
        again, undisturbed = start(0, tmp_path), result(other)
        assert result(again) == undisturbed
        anew, finished = start(0, tmp_path / "anew"), start(1, tmp_path)
        assert result(anew) == result(finished) == undisturbed
    finally:
        other.kill()
