"""Writes the fuzzers' first inputs: seeds.py FOLDER."""

import json
import shutil
import sys
import warnings
from pathlib import Path

import numpy as np
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case.node import collect_testcases

ROOT = Path(__file__).parents[2]


def with_constants(case):
    """Small operands become initializers, so that the fuzzer can reach the values that decide shapes."""
    graph = case.model.graph
    for port, value in list(zip(graph.input, case.data_sets[0][0], strict=False))[1:]:
        if isinstance(value, np.ndarray | np.generic) and value.size <= 16:
            graph.initializer.append(numpy_helper.from_array(np.asarray(value), port.name))
        elif isinstance(value, TensorProto):
            graph.initializer.append(value)
    return case.model.SerializeToString()


def main(folder):
    def path(reader, name):
        (folder / reader).mkdir(parents=True, exist_ok=True)
        return folder / reader / name

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for case in collect_testcases(None):
            if "expanded" not in case.name:
                path("onnx", case.name).write_bytes(with_constants(case))
    ops = json.loads((ROOT / "examples/resnet.json").read_text())["graph"]
    for count in range(1, 6):
        path("json", f"resnet{count}").write_text(json.dumps({"graph": ops[:count]}))
    shutil.copy(ROOT / "tests/data/version1.snug", path("saved", "version1"))
    for index, dtype in enumerate(["<f4", ">f8", "<f2", "i1", ">u2", "<i8", "?"]):
        np.save(path("npy", f"{index}.npy"), np.ones((2, 3, 1)[: index % 4], dtype, order="CF"[index % 2]))
    path("csv", "chain").write_text('\ufeffid;lower;upper;size\r\n"a""";0;2;100.0\r\nb;1;3;80\r\n')
    path("csv", "pinned").write_text(
        "id,start,end,size,alignment,offset,gaps\na,0,2,9,4,8,\nb,1,3,7,,,1-2\nc,0,1,8,2,,\n"
    )
    path("tuning", "one").write_text('{"version": 1, "problems": {"problem": {"candidate": 0.001}}}')
    path("problems", "plain").write_text('--dir=FWD_B,BWD_D --mb=1 g2mb2ic8ih9oc4oh5kh3sh2ph1n"a" # text\n')
    path("problems", "deep").write_text("--dt=bf16 --dir=BWD_WB --stag=axb mb1ic3id4ih5iw6oc2kd1kh2kw3dw1\n")
    path("problems", "miopen").write_text(
        "MIOpen: ./bin/MIOpenDriver convfp16 -n 1 -c 2 -H 5 -W 4 -k 2 -m trans -F 1\n"
    )
    operands = "src:f32:a:blocked:abc::f0 wei:f32:a:blocked:abc::f0 bia:undef::undef::: dst_f32::blocked:acb:f0"
    path("problems", "onednn").write_text(
        f"dnnl_verbose,exec,cpu,convolution,,backward_data,{operands},,,mb1_ic2oc2_iw5kw3"
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
