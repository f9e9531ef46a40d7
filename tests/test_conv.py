"""snug conv, and through it every convolution solver alone: the tool runs each from NaN and compares it with the
float64 reference, which test_reference.c and the tests of the ops check in their turn."""

import json
import random

import pytest
from conftest import IS_SANITIZED

KERNELS = [(3, 3), (3, 3), (1, 1), (5, 5), (1, 7), (7, 1), (1, 3), None, None, None]

slow_in_the_reference = pytest.mark.skipif(IS_SANITIZED, reason="the random problems cover the same solvers")


def solve(snug, *arguments, command="conv", **options):
    process = snug(command, "--json", "-i", 0, *arguments, **options)
    return [json.loads(line) for line in process.stdout.splitlines()]


def ran(results):
    return {(r["direction"], s["solver"]) for r in results for s in r["solvers"] if "declined" not in s}


def random_descriptor(rng):
    kernel = rng.choice(KERNELS)
    axes = rng.choice(["w", "hw", "hw", "dhw"])
    groups = rng.choice([1, 1, 1, 2, 3, 19])
    channels = [1, 1, 2, 3, 4, 8] if groups > 3 else [1, 2, 3, 7, 16, 17, 33, 70]
    text = f"mb{rng.choice([1, 2, 3])}g{groups}ic{groups * rng.choice(channels)}oc{groups * rng.choice(channels)}"
    for axis in axes:
        plain = kernel and axis != "d"
        size = kernel[axis == "w"] if plain else rng.randint(1, 3 if axis == "d" else 5)
        stride = rng.choice([1, 1, 1, 2]) if plain else rng.randint(1, 3)
        gap = 0 if plain else rng.choice([0, 0, 1, 2])
        extent, pad = rng.randint(1, {1: 300, 2: 24, 3: 6}[len(axes)]), rng.randint(0, size + 1)
        outputs = max((extent + pad + rng.randint(-1, size) - (size - 1) * (gap + 1) - 1) // stride + 1, 1)
        text += f"_i{axis}{extent}o{axis}{outputs}k{axis}{size}s{axis}{stride}d{axis}{gap}p{axis}{pad}"
    return text


def random_batch(tmp_path, seed, count, types="f32"):
    rng = random.Random(seed)
    lines = [
        " ".join(f"--{tag}={rng.choice(['abx', 'axb'])}" for tag in ("stag", "wtag", "dtag"))
        + f" --dt={rng.choice(types.split())} {random_descriptor(rng)}"
        for _ in range(count)
    ]
    (tmp_path / "problems").write_text("\n".join(lines))
    return "problems"


@pytest.mark.parametrize(("isa", "threads"), [("avx512", 2), ("avx2", 3), ("baseline", 1)])
def test_every_solver_on_random_problems(snug, tmp_path, isa, threads):
    results = solve(snug, random_batch(tmp_path, isa, 120), "-F", 0, "-b", 1, "--isa", isa, "--threads", threads)
    solvers = {(direction, name.split(":")[0]) for direction, name in ran(results)}
    data = ["implicit_gemm", "first_layer", "winograd", "small_group", "im2col"]
    assert solvers >= {("forward", name) for name in data} | {("backward-data", name) for name in [*data, "narrow"]}
    weights = ["gradient_gemm", "gradient_winograd", "small_group", "im2col"]
    assert solvers >= {("backward-weights", name) for name in weights}
    assert not any(name == "reference" for _, name in solvers)


@pytest.mark.parametrize("isa", ["avx512", "avx2", "baseline"])
def test_integers_are_exact(snug, tmp_path, isa):
    problems = random_batch(tmp_path, isa, 50, "s8 u8 u8:s8:s32 s8:u8:s32 u8:s8:u8")
    results = solve(snug, problems, "-F", 0, "-b", 1, "--isa", isa)
    assert {s["error"] for r in results for s in r["solvers"] if "error" in s} == {0}
    assert ran(results) >= {
        ("forward", "int8_conv"),
        ("backward-data", "int8_conv"),
        ("backward-weights", "gradient_gemm"),
    }
    assert not any(name == "reference" for _, name in ran(results))


def test_narrow_floats_with_odd_counts(snug, tmp_path):
    results = solve(snug, random_batch(tmp_path, 0, 50, "f16 bf16 bf16:bf16:f32"), "-F", 0, "-b", 1)
    assert {result["dtype"] for result in results} == {"f16", "bf16"}
    assert not any(name == "reference" for _, name in ran(results))


@pytest.mark.parametrize(("isa", "threads"), [("avx512", 7), ("avx2", 2), ("baseline", 1)])
def test_channels_first_needs_no_transposes_with_one_tap(snug, isa, threads):
    problems = ["mb3ic300oc70ih9kh1", "mb1ic2oc17iw2501kw1", "mb2ic5oc3id3ih2iw2100kd1kh1kw1", "mb1ic40oc9ih70kh1"]
    results = solve(snug, *problems, "-F", 3, "-b", 1, "--solver", "planar", "--isa", isa, "--threads", threads)
    assert [s["workspace_bytes"] <= threads * 100_000 for r in results for s in r["solvers"]] == [True] * 8


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_taps_that_tile_the_line_and_shallow_products(snug, layout):
    problems = ["mb2ic5oc9ih8kh2sh2", "mb1ic16oc7ih5iw120kh3kw3sh1sw3", "mb1ic2oc20ih37kh1", "mb1ic1oc16ih50kh3ph1"]
    assert len(solve(snug, *problems, "-F", 0, "-b", 1, "-I", layout, "-O", layout, "--variable-weights")) == 12


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_a_large_weight_gradient_is_transposed_in_pieces(snug, layout):
    results = solve(snug, "mb1ic200oc300ih5kh3ph1", "mb1ic150oc540iw9kw3", "-F", 4, "-f", layout, "--threads", 3)
    assert ran(results) >= {("backward-weights", name) for name in ("gradient_gemm", "gradient_winograd:1", "im2col")}
    (large,) = solve(snug, "mb1ic1024oc1024ih5kh3", "-F", 4, "-f", layout, "-V", 0, "--chosen", "--threads", 1)
    assert large["solvers"][0]["workspace_bytes"] < 1024 * 1024 * 9 * 4 / 4


def test_channels_first_is_transposed_in_bands(snug):
    results = solve(snug, "mb1ic16oc16ih500kh3ph1", "-F", 0, "-V", 0, "--chosen", "--threads", 2)
    assert max(s["workspace_bytes"] for r in results for s in r["solvers"]) < 16 * 500 * 500 * 4 / 5


def test_a_limit_counts_the_pack_of_weights_that_vary(snug):
    """Winograd would have them four times as large."""
    flags = "--variable-weights", "--arena-limit", "4MiB", "--isa", "avx2", "--threads", 2, "--chosen", "-V", 0
    (result,) = solve(snug, "mb16ic256oc256ih14kh3ph1", "-I", "NHWC", "-O", "NHWC", *flags)
    assert 0 < result["solvers"][0]["workspace_bytes"] <= 4 << 20


def test_a_guarded_data_gradient_is_tuned_and_has_a_chosen_solver(snug):
    (result,) = solve(snug, "mb2ic16oc16ih9kh3ph1", "-F", 2, "--chosen", "-s", 1)
    assert [solver["chosen"] for solver in result["solvers"]] == [True]


@slow_in_the_reference
def test_long_sums_stay_accurate(snug):
    results = solve(snug, "mb1ic16oc16ih800kh3", "mb1ic2048oc16ih6kh3ph1", "-F", 5, "-I", "NHWC", "-O", "NHWC")
    assert ("backward-weights", "gradient_winograd:0") in ran(results)


@slow_in_the_reference
def test_the_corpus(snug, corpus):
    """The other lists take minutes in the reference."""
    files = [
        corpus / "conv-shapes" / f"shapes_{name}" for name in ("basic", "dilated", "large_padding", "mobilenet_dw")
    ]
    results = solve(snug, *files, "--max-batch", 1, "-F", 0)
    assert len(results) == 3 * sum(line[0] not in "#\n" for path in files for line in path.read_text().splitlines(True))
    assert not any(name == "reference" for _, name in ran(results))


# ---- MIOpenDriver's command lines ----


def axes_of(result):
    return [[axis[key] for key in ("in", "out", "kernel", "stride", "dilation", "pad")] for axis in result["axes"]]


def test_a_line_from_a_log(snug):
    line = "-n 2 -c 8 -H 17 -W 9 -k 4 -y 1 -x 7 -p 0 -q 3 -u 2 -v 1 -m conv -g 2 -F 6 -t 1 --in_layout NHWC -O NHWC"
    for results in (
        solve(snug, *line.split(), command="convbfp16"),
        solve(snug, "bin/MIOpenDriver", "convbfp16", *line.split()),
    ):
        assert [result["direction"] for result in results] == ["backward-data", "backward-weights"]
        assert (results[0]["dtype"], results[0]["layout"], results[0]["groups"]) == ("bf16", "channels last", 2)
        assert axes_of(results[0]) == [[17, 9, 1, 2, 1, 0], [9, 9, 7, 1, 1, 3]]


LOG = """Epoch 1, # of steps: 2
MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver convfp16 -n 2 -c 8 -H 7 -W 9 -k 4 -y 1 -F 2 -t 1\r
MIOpen(HIP): Command [LogCmdBNorm] ./bin/MIOpenDriver bnorm -n 2 -c 8 -H 7 -W 9 -m 1 --forw 1
onednn_verbose,v1,primitive,exec,cpu,reorder,jit:uni,undef,src:f32::blocked:abcd::f0 dst:f32::blocked:acdb::f0,,,2x8,0.1
onednn_verbose,v1,primitive,exec,cpu,convolution,jit:avx2,backward_weights,src:f32:a:blocked:aBcd8b::f0 \
wei:f32:a:blocked:abcd::f0 bia:f32:a:blocked:a::f0 dst:f32:a:blocked:aBcd8b::f0,attr-scratchpad:user,\
alg:convolution_direct,g2mb3_ic8oc16_ih20oh10kh3sh2dh0ph1_iw9ow5kw3sw1dw1pw0,0.08
dnnl_verbose,exec,cpu,convolution,gemm:jit,forward_inference,src_bf16::blocked:abc:f0 wei_bf16::blocked:abc:f0 \
bia_undef::undef::f0 dst_f32::blocked:abc:f0,,alg:convolution_direct,mb1_ic2oc3_iw9ow7kw3sw1dw0pw0,0.02
"""


def test_a_whole_log_gives_each_convolution_once(snug):
    results = solve(snug, "/dev/stdin", stdin=LOG * 2)
    assert [(r["direction"], r["dtype"], r["layout"], r["batch"], r["groups"]) for r in results] == [
        ("backward-data", "f16", "channels first", 2, 1),
        ("backward-weights", "f32", "channels last", 3, 2),
        ("forward", "bf16", "channels first", 1, 1),
    ]
    assert axes_of(results[1]) == [[20, 10, 3, 2, 1, 1], [9, 5, 3, 1, 2, 0]]
    assert solve(snug, LOG.splitlines()[1])[0]["descriptor"] == results[0]["descriptor"]


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("-y 1", "-y 0", "log:2: --fil_h takes"),
        ("convfp16", "convfp8", "log:2: driver 'convfp8'"),
        ("iw9ow7kw3", "iw9ow7kw0", "log:6: iw, kw and sw must be positive"),
        (",alg:convolution_direct,mb1", "", "log:6: the line has no descriptor"),
    ],
)
def test_a_fault_in_a_log_has_its_line(snug, tmp_path, right, wrong, message):
    (tmp_path / "log").write_text(LOG.replace(right, wrong))
    assert message in snug("conv", "log", status=1).stderr


@pytest.mark.parametrize(
    ("flags", "axes"),
    [
        ("", [[32, 30, 3, 1, 1, 0]] * 2),
        ("-H 8 -W 7 -u 2 -v 2 -z same", [[8, 3, 3, 2, 1, 0], [7, 4, 3, 2, 1, 1]]),
        ("-H 8 -W 7 -p 1 -q 1 -z valid", [[8, 6, 3, 1, 1, 0], [7, 5, 3, 1, 1, 0]]),
        ("-H 5 -W 4 -m trans -u 2 -p 1 -Y 1 -j 2 -b 1", [[5, 10, 3, 2, 1, 1], [4, 8, 3, 1, 2, 0]]),
        ("-_ 3 -! 9 -@ 2 -$ 1 -# 3 -^ 2 -H 3 -W 4", [[9, 3, 2, 3, 2, 1], [3, 1, 3, 1, 1, 0], [4, 2, 3, 1, 1, 0]]),
    ],
)
def test_miopen_geometry(snug, flags, axes):
    assert [axes_of(result) for result in solve(snug, "-n", 1, *flags.split())] == [axes] * 3


def test_the_table_says_why_a_solver_declines(snug):
    table = snug("convint8", "-n", 1, "-F", 1).stdout
    assert "* int8_conv" in table and "declines: the problem is not in f32" in table
    table = snug("conv", "-n", 1, "-F", 1, "--exact", "--solver", "winograd").stdout
    assert "exact math mode" in table and "implicit_gemm" not in table


# ---- benchdnn's descriptors and batch files ----


@pytest.mark.parametrize(
    ("descriptor", "axes"),
    [
        ("ic3oc4iw9kw3", [[9, 7, 3, 1, 1, 0]]),
        ('ic3ih24oc4oh12kh7sh2ph3n"conv1*2"', [[24, 12, 7, 2, 1, 3]] * 2),
        ("ic3oc4_ih8oh8kh3dh1", [[8, 8, 3, 1, 2, 2]] * 2),
        ("ic3oc4_ih8iw8kh3kw3sh2", [[8, 3, 3, 2, 1, 0], [8, 6, 3, 1, 1, 0]]),
        ("ic3oc4_iw20ow4kw3sw2", [[20, 4, 3, 2, 1, -5]]),
        ("ic3oc4_id4kd1kd2", [[4, 3, 2, 1, 1, 0]] * 3),
    ],
)
def test_descriptors(snug, descriptor, axes):
    (result,) = solve(snug, descriptor)
    assert (axes_of(result), result["batch"], result["direction"]) == (axes, 2, "forward")
    assert axes_of(solve(snug, result["descriptor"])[0]) == axes


def test_batch_files(snug, tmp_path):
    (tmp_path / "sets").mkdir()
    (tmp_path / "sets/shapes").write_bytes(b'\xef\xbb\xbf# one\r\n\r\nic1oc2\\\r\n  iw5kw3n"a#1" # and a comment\r\n')
    (tmp_path / "sets/all").write_text(
        "--mb=3 --dir=BWD_D,bwd_wb --batch=shapes\n--reset --skip-impl=ref --batch=shapes"
    )
    process = snug("conv", "--json", "--batch=sets/all", "--dt=f16")
    results = [json.loads(line) for line in process.stdout.splitlines()]
    assert [(r["name"], r["batch"], r["direction"], r["dtype"]) for r in results] == [
        ("a#1", 3, "backward-data", "f16"),
        ("a#1", 3, "backward-weights", "f16"),
        ("a#1", 2, "forward", "f16"),
    ]
    assert "sets/all:2: '--skip-impl=ref': this option is ignored" in process.stderr


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ic1oc1iw3kw1\nic3oc4ih8kh3sw2", "list:2: 'ic3oc4ih8kh3sw2': iw, kw and sw must be positive"),
        ("ic3oc4id8kd3ih8kh3", "iw, kw and sw must be positive"),
        ("ic3oc4", "no spatial axis"),
        ("ic3ih8kh3", "ic and oc must be given"),
        ("ic3oc4ih2kh5", "leave no output along h"),
        ("ic3oc4ih8kh3xy1", "no key of a descriptor starts 'xy1'"),
        ("ic3oc99999999999ih8kh3", "expected a number"),
        ("g2ic3oc4ih8kh3", "cannot form 2 groups"),
        ("ic2000000000oc1id2000000000kd1", "overflows"),
        ("--dt=f64 ic3oc4ih8kh3", "--dt=f64 is not supported"),
        ("--batch=list", "nest over 16 deep"),
        ("--batch=missing", "missing"),
        ("ic3oc4\\", "ends after a backslash"),
        ("# nothing", "describe no problem"),
    ],
)
def test_bad_batch_files(snug, tmp_path, text, message):
    (tmp_path / "list").write_text(text)
    assert message in snug("conv", "list", status=1).stderr


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("-u 0", 2, "--conv_stride_h takes a whole number from 1"),
        ("-H 2", 2, "no output along h"),
        ("-I CHWN", 2, "--in_layout takes"),
        ("-c 4 ic3oc4ih8kh3", 2, "--in_channels cannot be combined"),
        ("-d x.bin", 1, "--in_data x.bin is not supported"),
        ("--solver fast", 1, "there is no solver 'fast'"),
    ],
)
def test_bad_flags(snug, flags, status, message):
    assert message in snug("conv", *flags.split(), status=status).stderr
