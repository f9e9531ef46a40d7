"""snug pack, checked by a sweep over the placement that it writes."""

import csv
import io

import numpy as np
import pytest

CHAIN = "id,lower,upper,size\na,0,2,100\nb,1,3,80\nc,2,4,60\n"

# At most 4 bytes are live at once, yet no placement fits in 4.
AWKWARD = "id,lower,upper,size\na,0,1,2\nb,0,2,2\nc,1,3,1\nd,1,4,1\ne,2,4,1\nf,3,5,2\ng,4,5,2\nh,2,3,1\n"


def height(text):
    """Fails if two buffers that are live together share a byte."""
    rows = list(csv.DictReader(io.StringIO(text)))
    lower, upper, size, offset = (np.array([int(r[key]) for r in rows]) for key in ("lower", "upper", "size", "offset"))
    live = np.zeros(0, int)
    for i in np.argsort(lower):
        live = live[upper[live] > lower[i]]
        assert not np.any((offset[live] < offset[i] + size[i]) & (offset[i] < offset[live] + size[live]))
        live = np.append(live, i)
    assert offset.min() >= 0
    return (offset + size).max()


@pytest.fixture
def pack(snug, tmp_path):
    def call(text, *flags, status=0):
        (tmp_path / "in.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return snug("pack", "in.csv", *flags, status=status)

    return call


def test_a_solution_is_the_input_with_offsets(pack):
    done = pack(CHAIN)
    assert done.stdout == "id,lower,upper,size,offset\na,0,2,100,0\nb,1,3,80,100\nc,2,4,60,0\n"
    assert "180 bytes" in done.stderr
    assert pack(done.stdout, "--capacity", 180).stdout == done.stdout


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CHAIN.replace("\n", "\r\n"),
        CHAIN.replace(",", ";"),
        "sep=;\r\n" + CHAIN.replace(",", ";"),
        CHAIN.replace(",", "\t"),
        CHAIN.replace(",", " , ").upper(),
        "\n" + CHAIN.replace("\n", ",\n,,,,\n\n"),
        CHAIN.replace("100", '"100.0"').rstrip(),
        "size,buffer,end,begin\n100,a,1,0\n80,b,2,1\n60,c,3,2\n",
    ],
)
def test_files_as_users_save_them(pack, saved):
    assert [line.split(",")[-1] for line in pack(saved).stdout.splitlines()] == ["offset", "0", "100", "0"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        (CHAIN.encode("utf-16"), "UTF-8"),
        (CHAIN.replace("size", "bytes"), "no column 'size'"),
        (CHAIN.replace("upper", "start"), "'lower' and 'start' mean the same"),
        (CHAIN.replace("100", "1.000"), "line 2: size is '1.000'"),
        (CHAIN.replace("100", "9" * 19), "64-bit"),
        (CHAIN.replace("100", "9" * 18).replace("80", "9" * 18).replace("60", "9" * 18), "overflows"),
        (CHAIN.replace("80", "-1"), "line 3: size is -1"),
        (CHAIN.replace("1,3", "3,1"), "line 3: upper is 1"),
        (CHAIN.replace("80", "80,1"), "line 3 has 5 fields"),
        (CHAIN.replace("b", '"b'), "line 3: a quote"),
        (CHAIN + "Total,3,9,240\n", "totals"),
        ("id,lower,upper,size,offset\na,0,2,8,0\nb,1,3,8,4\n", "row 2 is pinned over another"),
    ],
)
def test_bad_files_name_the_cause(pack, text, cause):
    message = pack(text, status=1).stderr
    assert "in.csv" in message and cause in message


def test_alignment_pins_and_other_columns_are_kept(pack):
    text = 'id,lower,upper,size,alignment,offset,note\n"a,""1",0,2,10,,3,x\nb,0,2,4,8,,y\nc,0,2,3,1,,z\n'
    rows = list(csv.DictReader(io.StringIO(pack(text).stdout)))
    assert [(r["id"], r["note"], r["offset"]) for r in rows] == [('a,"1', "x", "3"), ("b", "y", "16"), ("c", "z", "0")]


def test_impossible_is_told_from_not_found(pack, tmp_path):
    assert "impossible" in pack(CHAIN, "--capacity", 179, status=1).stderr
    assert "impossible" in pack(AWKWARD, "--capacity", 4, "-o", "out.csv", status=1).stderr
    assert "not found in time" in pack(AWKWARD, "--capacity", 4, "--effort", 0, status=1).stderr
    assert not (tmp_path / "out.csv").exists()
    assert height(pack(AWKWARD).stdout) == 5


def test_gaps_are_never_called_impossible(pack):
    text = "id,lower,upper,size,gaps\na,0,9,8,2-7\nb,3,5,8,\n"
    message = pack(text, "--capacity", 8, status=1).stderr
    assert "gaps" in message and "impossible" not in message


def test_tight_problems_fit(snug, corpus):
    for path in sorted(corpus.glob("allocations/?.1048576.csv")):
        assert height(snug("pack", path, "--capacity", "1MiB").stdout) <= 1 << 20, path


@pytest.mark.parametrize(
    ("name", "bound"),
    [("G_1", 3030937746), ("Y_1", 497261190115), ("pangu_2.6B", 5530099775), ("resnet50", 1515472556)],
)
def test_large_problems_come_within_a_percent(snug, corpus, name, bound):
    assert height(snug("pack", corpus / f"allocations/{name}.csv").stdout) <= 1.01 * bound


def test_a_long_problem_is_repaired_down_to_its_bound(pack, rng):
    """One search over all of it would need several times this effort to place each buffer once."""
    births = np.arange(30_000)
    deaths, sizes = births + rng.integers(1, 40, births.size), rng.integers(1, 9999, births.size)
    changes = np.zeros(deaths.max() + 1, int)
    np.add.at(changes, births, sizes)
    np.add.at(changes, deaths, -sizes)
    text = "id,lower,upper,size\n" + "".join(f"b{i},{i},{deaths[i]},{sizes[i]}\n" for i in births)
    assert height(pack(text, "--effort", 1).stdout) == changes.cumsum().max()
