"""DTensor parameters on two ranks, against one unsharded model under torch.optim in float64."""

import copy
import math
from datetime import timedelta

import numd.torch
import pytest
import torch
import torch.distributed as dist
from elsewhere import Elsewhere
from torch import nn
from twins import assert_same, through_a_file

RANKS = 2

pytestmark = pytest.mark.large


def serve(rank, folder, device, client):
    """Runs the case that is named in the folder, each time that it is asked to."""
    store = f"file://{folder}/store"
    # Under plain "gloo", some releases give a mesh NCCL, which refuses two ranks on one card.
    backend = "cpu:gloo,cuda:gloo" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store, timedelta(seconds=60), RANKS, rank)
    while True:
        name, transport = (folder / "case").read_text().split()
        CASES[name](device, {"client": client, "transport": transport}, folder / transport)
        yield name


CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def mesh_of(device, *shape):
    from torch.distributed.device_mesh import init_device_mesh

    if device == "cuda":
        torch.cuda.set_device(0)
    return init_device_mesh(device, shape, mesh_dim_names=("outer", "inner")[-len(shape) :])


def cut(whole, mesh, *dimensions):
    """This rank's DTensor of `whole`, sharded in a dimension or, for None, replicated."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    local = whole
    for place, dimension in enumerate(dimensions):
        if dimension is not None:
            length = -(-local.shape[dimension] // mesh.size(place))
            begin = length * mesh.get_local_rank(place)
            local = local[(slice(None),) * dimension + (slice(begin, begin + length),)]
    placements = [Replicate() if each is None else Shard(each) for each in dimensions]
    layout = {"shape": whole.shape, "stride": whole.stride()}
    return DTensor.from_local(local.float().contiguous(), mesh, placements, **layout)


def local(tensor):
    return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach()


class Pieces:
    """Uneven, empty, replicated and plain parameters, and whole ones in float64 beside them."""

    SHAPES = ((5, 3), (1, 4), (3, 5), (4,), (6,))

    def __init__(self, device, options, kind="AdamW", mesh_shape=(RANKS,), **hyper):
        mesh = mesh_of(device, *mesh_shape)
        outer = (None,) * (mesh.ndim - 1)
        self._cuts = [(*outer, 0), (*outer, 0), (1, *outer), (*outer, None), None]
        self._mesh, self._device = mesh, device
        self.wholes = [nn.Parameter(each) for each in self._drawn(0)]
        self.params = nn.ParameterList(self._pieces(self.wholes))
        self.theirs = getattr(torch.optim, kind)(self.wholes, **hyper)
        self.ours = getattr(numd.torch, kind)(self.params.parameters(), **hyper, **options)

    def _drawn(self, seed):
        generator = torch.Generator().manual_seed(seed)
        return [torch.randn(shape, generator=generator).double() for shape in self.SHAPES]

    def _pieces(self, wholes):
        moved = [whole.detach().to(self._device) for whole in wholes]
        return [
            whole.float() if how is None else cut(whole, self._mesh, *how)
            for whole, how in zip(moved, self._cuts, strict=True)
        ]

    def backward(self, seed, only=range(5)):
        grads = self._drawn(seed)
        for index, piece in enumerate(self._pieces(grads)):
            self.wholes[index].grad = grads[index] if index in only else None
            self.params[index].grad = piece if index in only else None

    def train(self, seeds, only=range(5)):
        for seed in seeds:
            self.backward(seed, only)
            norm = nn.utils.clip_grad_norm_(self.wholes, self.ours.clip_norm or math.inf)
            self.theirs.step()
            self.ours.step()
            assert self.ours.grad_norm == pytest.approx(norm.item())
            self.ours.zero_grad(set_to_none=False)
        self.check()
        return self

    def check(self):
        assert_same(
            list(map(local, self.params)), list(map(local, self._pieces(self.wholes))), 1e-5
        )


@case
def shards_step_as_whole_tensors(device, options, folder):
    for mesh_shape in [(RANKS,), (1, RANKS), (RANKS, 1)]:
        for kind, hyper in [("AdamW", {}), ("SGD", {"momentum": 0.9})]:
            pieces = Pieces(device, options | {"clip_norm": 2}, kind, mesh_shape, lr=0.1, **hyper)
            pieces.train([1, 2]).train([3], only=[1]).train([4], only=[4]).train([5])
            assert pieces.ours.steps == 5


@case
def a_gradient_that_is_a_partial_sum_is_summed(device, options, folder):
    from torch.distributed.tensor import DTensor, Partial

    mesh = mesh_of(device, RANKS)
    param = nn.Parameter(cut(torch.zeros(2, device=device), mesh, None))
    optimizer = numd.torch.SGD([param], lr=1, **options)
    part = torch.full([2], 1.0 + dist.get_rank(), device=device)
    param.grad = DTensor.from_local(part, mesh, [Partial()])
    optimizer.step()
    assert local(param).tolist() == [-3, -3]


@case
def one_bad_shard_stops_every_rank(device, options, folder):
    pieces = Pieces(device, options).train([1])
    for index, others_have_any in [(0, True), (4, True), (0, False)]:
        pieces.backward(2)
        if dist.get_rank() == 1:
            local(pieces.params[index].grad).view(-1)[0] = math.nan
        elif not others_have_any:
            pieces.ours.zero_grad()
        with pytest.raises(numd.NonFiniteGradient):
            pieces.ours.step()
    assert pieces.train([3]).ours.steps == 2


@case
def what_needs_a_whole_tensor_is_refused(device, options, folder):
    pieces = Pieces(device, options)
    for kind, more, words in [
        ("LAMB", {}, "max_unorm=1"),
        ("LARS", {"momentum": 0.9}, "max_unorm=0.02"),
        ("AdamW", {"percentile_clipping": 5}, "percentile_clipping"),
        ("AdamW", {"state": "static8"}, "static8"),
        ("AdamW", {"workers": 2, "worker": 0, "name": "team"}, "workers"),
        ("MicroAdam", {}, "microadam"),
        ("MFAC", {}, "mfac"),
    ]:
        with pytest.raises(ValueError, match=f"sharded, and .*{words}.* whole tensor"):
            getattr(numd.torch, kind)(pieces.params.parameters(), lr=1, **options, **more)
    with pytest.raises(ValueError, match="max_unorm"):
        pieces.ours.add_param_group({"params": copy.deepcopy(pieces.params[0]), "max_unorm": 1})
    pieces.ours.param_groups[0]["max_unorm"] = 1
    pieces.backward(1)
    with pytest.raises(ValueError, match="max_unorm"):
        pieces.ours.step()
    pieces.ours.param_groups[0]["max_unorm"] = 0
    pieces.train([1])

    coded = numd.torch.AdamW(pieces.params.parameters(), state="blockwise8", **options)
    coded.step()
    with pytest.raises(ValueError, match="8-bit state"):
        coded.state_dict()


@case
def checkpoints_hold_dtensors(device, options, folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    for kind, hyper in [("AdamW", {}), ("SGD", {"momentum": 0.9, "dampening": 0.5})]:
        first = Pieces(device, options, kind, lr=0.1, **hyper).train([1, 2])
        saved = first.ours.state_dict()
        model, state = get_state_dict(first.params, first.ours)
        dcp.save({"model": model, "state": state}, checkpoint_id=folder / kind)

        for mesh_shape in [None, (RANKS, 1)]:  # The second is sharded in another way.
            second = Pieces(device, options, kind, mesh_shape or (RANKS,), lr=0.1, **hyper)
            if mesh_shape:
                with pytest.raises(ValueError, match="not sharded as that parameter is"):
                    second.ours.load_state_dict(saved)
                model, state = get_state_dict(second.params, second.ours)
                dcp.load({"model": model, "state": state}, checkpoint_id=folder / kind)
                set_state_dict(
                    second.params, second.ours, model_state_dict=model, optim_state_dict=state
                )
            else:
                with pytest.raises(ValueError, match="not sharded as that parameter is"):
                    second.ours.load_state_dict(first.theirs.state_dict())
                second.params.load_state_dict(first.params.state_dict())
                second.ours.load_state_dict(through_a_file(saved))
            second.wholes, second.theirs = copy.deepcopy((first.wholes, first.theirs))
            assert second.train([3]).ours.steps == 3


@case
def fsdp2_trains_under_a_grad_scaler(device, options, folder):
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1)).to(device)
    whole, mesh = copy.deepcopy(model).double(), mesh_of(device, RANKS)
    for module in (model[0], model):
        fully_shard(module, mesh=mesh)
    ours = numd.torch.AdamW(model.parameters(), lr=0.1, clip_norm=0.1, **options)
    theirs = torch.optim.AdamW(whole.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler(device, init_scale=1024)
    for step in range(4):
        batches = torch.randn(RANKS, 3, 4).to(device)
        scaler.scale(model(batches[dist.get_rank()]).square().mean()).backward()
        if step != 1:
            whole(batches.double()).square().mean().backward()
            nn.utils.clip_grad_norm_(whole.parameters(), 0.1)
            theirs.step()
        elif dist.get_rank() == 1:
            local(model[0].bias.grad)[0] = math.inf
        scaler.step(ours)
        scaler.update()
        ours.zero_grad()
        theirs.zero_grad()
    assert (ours.steps, scaler.get_scale()) == (3, 512)
    for param, expected in zip(model.parameters(), whole.parameters(), strict=True):
        assert_same(local(param), local(cut(expected.detach(), mesh, 0)), 1e-4)


@pytest.fixture(scope="module")
def ranks(daemon, tmp_path_factory):
    """ranks(case, transport) runs it on both. They are started again only after a failure."""
    started, folders = [], []

    def run(name, transport):
        if not started:
            folders.append(tmp_path_factory.mktemp("ranks"))
            place = (folders[-1], daemon.backend, daemon.client())
            started.extend(Elsewhere(serve, rank, *place) for rank in range(RANKS))
        (folders[-1] / "case").write_text(f"{name} {transport}")
        for process in started:
            process.release()
        try:
            return [process.result() for process in started]
        except BaseException:
            end()
            raise

    def end():
        while started:
            started.pop().kill()

    yield run
    end()


@pytest.mark.parametrize("transport", ["map", "send"])
@pytest.mark.parametrize("name", CASES)
def test_two_ranks(ranks, name, transport):
    assert ranks(name, transport) == [name] * RANKS
