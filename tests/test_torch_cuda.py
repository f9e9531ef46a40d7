"""Python and torch.compile on CUDA tensors, against PyTorch in float64."""

import copy

import numpy as np
import pytest

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
import snug as package  # noqa: E402
import snug.torch  # noqa: E402

nn = torch.nn


def assert_close(got, want, tolerance=1e-5):
    assert got.is_cuda and (got.double() - want).norm() <= tolerance * want.norm()


def network():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 16, 3, groups=16)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(576, 32), nn.LayerNorm(32), nn.GELU()).cuda()


def test_a_program_takes_arrays_or_cuda_tensors(onnx_file, rng):
    w, x = rng.normal(size=(40, 24)).astype(np.float32), rng.normal(size=(5, 40)).astype(np.float32)
    model = onnx_file("g (float[n,40] x) => (float[n,24] y) { p = MatMul(x, w) y = Tanh(p) }", w=w)
    program, want = package.compile(model, device="cuda"), np.tanh(x.astype(float) @ w)
    np.testing.assert_allclose(program.run({"x": x})["y"], want, atol=1e-5)
    misaligned = torch.cat([torch.zeros(1), torch.tensor(x).flatten()]).cuda()[1:].view(5, 40)
    with torch.cuda.stream(torch.cuda.Stream()):
        results = [program.run({"x": t})["y"] for t in [misaligned, *[torch.tensor(x).cuda() for _ in range(20)]]]
    torch.cuda.synchronize()
    for y in results:
        assert_close(y, torch.tensor(want).cuda())
    with pytest.raises(package.Error, match="device='cuda'"):
        package.compile(model).run({"x": misaligned})


def test_a_training_step():
    model, x = network(), torch.randn(4, 3, 32, 32, device="cuda")
    exact = copy.deepcopy(model).double()
    y, want = torch.compile(model, backend=snug.torch.backend, options={"strict": True})(x), exact(x.double())
    assert_close(y, want)
    y.square().sum().backward()
    want.square().sum().backward()
    for name in ("0.weight", "1.weight", "4.weight", "6.weight", "7.bias"):
        assert_close(model.get_parameter(name).grad, exact.get_parameter(name).grad, 1e-4)
    assert_close(model[1].running_var, exact[1].running_var)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 5e-3)])
def test_frozen_inference_inside_a_cuda_graph(dtype, tolerance):
    model, x = network().eval().to(dtype), torch.randn(4, 3, 32, 32, device="cuda", dtype=dtype)
    compiled = torch.compile(model, backend=snug.torch.backend, options={"freeze": True, "strict": True})
    with torch.no_grad():
        compiled(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = compiled(x)
        x.normal_()
        graph.replay()
        assert_close(y, copy.deepcopy(model).double()(x.double()), tolerance)


def test_tensors_of_both_devices():
    def mixed(x, y):
        return (x * 2).softmax(0), (y + 1).cuda() * x

    x, y = torch.randn(9, device="cuda"), torch.randn(9)
    for got, want in zip(torch.compile(mixed, backend=snug.torch.backend)(x, y), mixed(x.double(), y), strict=True):
        assert_close(got, want)


def test_a_bad_index_fails_its_own_call():
    table = nn.Embedding(10, 8).cuda()
    compiled = torch.compile(table, backend=snug.torch.backend)
    with torch.no_grad():
        with pytest.raises(package.Error, match="out of range"):
            compiled(torch.tensor([1, 10], device="cuda"))
        assert_close(compiled(torch.tensor([1, 9], device="cuda")), table.weight[[1, 9]].double())
