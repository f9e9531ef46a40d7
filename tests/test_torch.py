"""The PyTorch backend as users meet it: whole networks, state, partitions, shapes, memory and several processes."""

import copy
import doctest
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
sys.path += [str(Path(__file__).parent.parent / folder) for folder in ("bench", "examples")]
import snug.torch  # noqa: E402
import train_digits  # noqa: E402
import train_distributed  # noqa: E402
from conftest import ROOT  # noqa: E402
from manual import code_blocks  # noqa: E402
from pytorch import peak_bytes  # noqa: E402
from torch import nn  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402
from torch_checks import assert_like_eager, assert_same, compiled, left_to_pytorch, step  # noqa: E402
from torch_networks import NAMES, network  # noqa: E402

# In place of the entry point, which only an installed package has.
if "snug" not in torch.compiler.list_backends():
    torch._dynamo.register_backend(snug.torch.backend, "snug")


@pytest.fixture(autouse=True)
def fresh_start():
    torch.compiler.reset()
    torch.manual_seed(0)


def small_cnn(blocks=1, width=8):
    layers = [train_digits.block(width if i else 3, width) for i in range(blocks)]
    head = nn.MaxPool2d(2), nn.Dropout(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 4)
    return nn.Sequential(*layers, *head)


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def flat(tensors):
    return torch.cat([x.detach().flatten().double() for x in tensors])


@pytest.mark.parametrize("name", NAMES)
def test_network_trains_wholly_in_snug(name):
    """Gradients jump where rounding flips a ReLU, in eager mode too. So the best of some batches counts."""
    model, x = network(name, 2, 16 if name == "unet" else 64)
    twin, exact, run = copy.deepcopy(model), copy.deepcopy(model).double(), compiled(model, strict=True)
    errors = []
    for batch in [x.roll(shift, -1) for shift in range(6)]:
        truth = flat(step(exact, exact, [batch.double() if x.is_floating_point() else batch]))
        errors.append([(flat(step(*pair, [batch])) - truth).norm() for pair in ((run, model), (twin, twin))])
    error, eager_error = torch.tensor(errors).amin(0)
    assert error <= 4 * eager_error
    assert [len(report.plans) for report in snug.torch.reports()[-2:]] == [1, 1]


def test_digits_are_learnt_as_well_as_in_eager_mode():
    accuracy = train_digits.accuracy("snug", epochs=4)
    assert accuracy > 0.95 and accuracy == pytest.approx(train_digits.accuracy(None, epochs=4), abs=0.01)


@pytest.mark.parametrize("text", code_blocks(ROOT / "docs/pytorch.md", "python"))
def test_the_examples_of_the_manual(text):
    names = {"torch": torch, "model": small_cnn()}
    exec("".join(example.source for example in doctest.DocTestParser().get_examples(text)) or text, names)
    names["model"](torch.randn(2, 3, 8, 8)).sum().backward()


def test_steps_follow_eager_mode_through_changing_shapes_and_layouts():
    model = small_cnn()
    twin, run = copy.deepcopy(model), compiled(model, strict=True)
    images = [torch.randn(shape) for shape in [(4, 3, 8, 8), (3, 3, 8, 8), (5, 3, 10, 6), (2, 3, 7, 9), (3, 3, 8, 8)]]
    for x in [*images, images[2].to(memory_format=torch.channels_last), images[2][:, :, ::2]]:
        assert_same(step(run, model, [x]), step(twin, twin, [x]))
        for weight in [*model.parameters(), *twin.parameters()]:
            weight.data.mul_(0.9)


@pytest.mark.parametrize("freeze", [False, True])
def test_inference_sees_new_weights(freeze):
    first, second, x = small_cnn().eval(), small_cnn().eval(), torch.randn(2, 3, 8, 8)
    run = compiled(lambda model: model(x), freeze=freeze)
    with torch.no_grad():
        for model in first, second, first:
            assert_same([run(model)], [model(x)])
        first.load_state_dict(second.state_dict())
        assert_same([run(first)], [second(x)])
        before = run(first)
        first[0][0].weight.data.neg_()  # which no version counter records
        assert_same([run(first)], [before if freeze else first(x)])


def test_frozen_weights_also_reach_the_ops_left_to_pytorch():
    class Model(nn.Linear):
        def forward(self, x):
            return super().forward(super().forward(x).lgamma()) + self.bias.lgamma(), self.weight.t()

    model, x = Model(4, 4), torch.randn(3, 4)
    run = compiled(model, freeze=True)
    with torch.no_grad():
        for scale in 1, None, 2, None:
            if scale:
                model.bias.mul_(scale)
            assert_same(run(x), model(x))


def test_ops_without_a_rule_stay_in_pytorch_and_are_reported(caplog):
    def function(x, w):
        y = nn.functional.conv2d(x, w).relu()
        return torch.lgamma(y.sort(1).values + 1).view(2, -1) * 2, (y.double() ** 2).float().unfold(2, 2, 1).sum(-1)

    assert_like_eager(function, leaf(2, 3, 6, 6), leaf(4, 3, 3, 3))
    assert left_to_pytorch()["aten.lgamma.default"] == "there is no rule for it"
    assert "float64" in left_to_pytorch()["aten.pow.Tensor_Scalar"]
    assert "aten.convolution.default" not in left_to_pytorch() and "aten.lgamma" in caplog.text
    with pytest.raises(snug.UnsupportedError, match="lgamma"):
        compiled(torch.lgamma, strict=True)(torch.ones(3))


def test_what_the_library_refuses_stays_in_pytorch():
    assert_like_eager(lambda x: x.softmax(0) + x.cumsum(0), leaf())
    assert "aten._softmax.default" in left_to_pytorch()


def test_shapes_that_depend_on_data():
    def function(x):
        return (x.exp()[x > 0] * 2).sum() + x.sin()

    run = compiled(function)
    for x in leaf(9), leaf(9), -leaf(9).abs().detach().requires_grad_():
        assert_same(step(run, None, [x]), step(function, None, [x]))


def test_empty_tensors():
    assert_like_eager(lambda x, y: (torch.cat([x, y]).exp(), x.sum(0)), leaf(0, 3), leaf(2, 3))


def test_random_numbers_are_those_of_eager_mode():
    def function(x):
        return nn.functional.dropout(x.t()), torch.bernoulli(x.sigmoid()), torch.randn_like(x), torch.rand(3) + 1

    assert_like_eager(function, leaf(20, 30))


def test_inputs_are_mutated_and_views_alias():
    def function(x, counter):
        counter[1:].add_(x.detach()[0, 1:])
        y = x * counter.clone()
        return x.t(), y, y[1], y.t()

    x = leaf(3, 4)
    assert_like_eager(function, x, torch.ones(4))
    transposed, y, row, _ = compiled(function)(x, torch.ones(4))
    assert transposed.data_ptr() == x.data_ptr() and row.data_ptr() == y[1].data_ptr()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_results_have_the_strides_of_eager_mode(layout):
    model, x = train_digits.block(3, 8).to(memory_format=layout), torch.randn(2, 3, 5, 5).to(memory_format=layout)
    got, expected = step(compiled(model), model, [x]), step(model, model, [x])
    assert [y.stride() for y in got] == [y.stride() for y in expected]


def test_an_optimizer_step_can_be_compiled():
    weights = leaf(5, 4)
    twin = copy.deepcopy(weights)
    steps = torch.compile(torch.optim.AdamW([weights], 0.1).step, backend="snug"), torch.optim.AdamW([twin], 0.1).step
    for _ in range(3):
        weights.grad = twin.grad = torch.randn(5, 4)
        for update in steps:
            update()
    assert_same([weights], [twin])
    assert not snug.torch.reports()[-1].left_to_pytorch


def test_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        assert_like_eager(small_cnn(), torch.randn(4, 3, 8, 8), tolerance=2**-6, strict=True)


def test_saved_tensors_outlive_later_steps():
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    batches, gradients = torch.randn(3, 5, 4), []
    for run in compiled(model), model:
        losses = [run(x).square().sum() for x in batches]
        gradients.append([torch.autograd.grad(y, model[0].weight, retain_graph=True)[0] for y in losses * 2])
    assert_same(*gradients)


def test_what_depends_on_no_tensor_is_not_saved():
    def function(x):
        return nn.functional.interpolate(x, scale_factor=3, mode="bilinear")

    assert not compiled(function)(leaf(1, 2, 5, 4)).grad_fn.saved_tensors


def test_checkpoints_repeat_their_dropout():
    def function(x):
        return checkpoint(lambda y: nn.functional.dropout(y.sin()).exp(), x, use_reentrant=False)

    assert_like_eager(function, leaf(8, 8))


@pytest.mark.parametrize("index", [-1, 5])
def test_an_index_out_of_range_is_an_error(index):
    with pytest.raises(snug.Error, match="out of range"):
        compiled(nn.Embedding(5, 3))(torch.tensor([1, index]))


def test_unknown_options_are_refused():
    with pytest.raises(Exception, match="memory_limit.*but was given.*memory"):
        compiled(torch.sin, memory=1)(torch.ones(2))


def test_threads_may_share_a_function():
    model, batches = small_cnn().eval().requires_grad_(False), torch.randn(16, 2, 3, 32, 32)
    run = compiled(model)
    run(batches[0])
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(run, batches)), list(map(model, batches)))


def test_pytorch_and_snug_share_one_pool_of_threads():
    model, x = small_cnn(width=32), torch.randn(8, 3, 32, 32)
    run = compiled(model)
    for count in 1, torch.get_num_threads():
        torch.set_num_threads(count)
        step(model, model, [x])
        threads = set(os.listdir("/proc/self/task"))
        step(run, model, [x])
        assert snug.torch.reports()[-1].plans[0].to_dict()["threads"] == count
    assert len(set(os.listdir("/proc/self/task")) - threads) == 0


def test_a_memory_limit_is_kept():
    model, x = small_cnn(blocks=12, width=16), torch.randn(8, 3, 48, 48)
    limit = peak_bytes(lambda: model(x).sum().backward()) // 2
    run = compiled(model, memory_limit=limit)
    own = 4 * sum(weight.numel() for weight in model.parameters())
    run(x).sum().backward()
    assert peak_bytes(lambda: run(x).sum().backward()) <= limit + own
    assert max(report.peak_bytes for report in snug.torch.reports()[-2:]) <= limit
    limited = step(run, model, [x])[:-36]
    assert_same(limited, step(compiled(model), model, [x])[:-36], 1e-4)


def test_an_impossible_memory_limit_is_an_error():
    with pytest.raises(Exception, match="does not fit the memory limit"):
        compiled(small_cnn(), memory_limit="1KiB")(torch.randn(4, 3, 32, 32))


def train_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    model, images, labels = train_distributed.problem()
    train_distributed.train(model, images, labels, steps=3)
    assert len(snug.torch.reports()) > 2 and not left_to_pytorch()  # PyTorch splits the graph between buckets
    torch.save([weight.grad for weight in model.parameters()], folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()


def test_two_ranks_get_the_gradients_of_one_process(tmp_path):
    torch.multiprocessing.spawn(train_rank, (tmp_path,), nprocs=2)
    model, images, labels = train_distributed.problem()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    for rank in range(2):
        assert_same(torch.load(tmp_path / f"{rank}.pt"), [weight.grad for weight in model.parameters()])
