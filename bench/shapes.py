"""Times the compilation of new shapes beside a living program, whose packed weights they share.

The model's inputs have two symbolic extents, the batch and the tokens. Usage: shapes.py MODEL.onnx
"""

import sys
import time

import numpy as np
import snug

SHAPES = [(1, 128), (1, 17), (1, 384), (4, 64), (8, 200), (8, 512)]


def main() -> None:
    program = snug.compile(sys.argv[1])
    for shape in SHAPES:
        inputs = {name: np.ones(shape, np.int64) for name in program.input_names}
        start = time.perf_counter()
        program._compiled_for(inputs)  # `run` would add the time of running
        print(f"{shape[0]:2} x {shape[1]:3} {1e3 * (time.perf_counter() - start):8.1f} ms")


if __name__ == "__main__":
    main()
