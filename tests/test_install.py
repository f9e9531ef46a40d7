"""What `meson install` gives, used from outside the checkout."""

import os
import subprocess

import pytest
from conftest import IS_SANITIZED, ROOT, TOOL

BUILD = TOOL.parent.parent


def shell(command, **env):
    process = subprocess.run(["bash", "-ec", command], env=os.environ | env, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Finds a file by name among those that are installed."""
    if IS_SANITIZED:
        pytest.skip("a sanitized library needs flags that pkg-config does not give")
    root = tmp_path_factory.mktemp("root")
    shell('meson install -C "$BUILD" --no-rebuild', BUILD=BUILD, DESTDIR=root)
    return lambda name: next(path for path in root.rglob(name) if path.is_file())


@pytest.mark.parametrize("library, option", [("libsnug.so.0", "--dynamic"), ("libsnug.a", "--extern-only")])
def test_libraries_export_only_their_own_prefix(installed, library, option):
    lines = shell(f'nm --defined-only {option} "$LIBRARY"', LIBRARY=installed(library)).splitlines()
    symbols = [line.split()[2] for line in lines if len(line.split()) == 3]
    assert "snug_execute" in symbols and all(symbol.startswith("snug_") for symbol in symbols)


@pytest.mark.parametrize("static", ["", "--static"])
@pytest.mark.parametrize("compiler", ["cc -std=c99", "c++ -x c++"])
def test_a_program_builds_with_pkg_config_alone(installed, tmp_path, compiler, static):
    output = shell(
        f"""cd "$WORK"; cp "$EXAMPLES/run_model.c" .
        flags=$(pkg-config --define-variable=prefix="$PREFIX" {static} --cflags --libs snug)
        {compiler} {static} -Wall -Werror run_model.c $flags
        ./a.out "$EXAMPLES/resnet.json" 2MiB""",
        WORK=tmp_path,
        EXAMPLES=ROOT / "examples",
        PREFIX=installed("snug.h").parent.parent,
        PKG_CONFIG_PATH=installed("snug.pc").parent,
        LD_LIBRARY_PATH="" if static else installed("libsnug.so").parent,
    )
    assert 0 < int(output.split()[-2]) <= 2 << 20


def test_the_example_that_builds_a_graph():
    assert "corner 5, edge 7, inside 10" in shell('"$EXAMPLE"', EXAMPLE=BUILD / "examples/build_graph")


def test_the_manual_lists_the_options(installed):
    assert r"\-\-arena\-limit" in installed("snug.1").read_text()


@pytest.mark.parametrize(
    "line, expected", [("be", "bench"), ("run m.onnx --out", "--output-dir"), ("run m.onnx --planner r", "refcount")]
)
def test_completion(installed, line, expected):
    complete = f"""source "$SCRIPT"; COMP_WORDS=(snug {line}); COMP_CWORD={len(line.split())}
        _snug "$TOOL"; echo "${{COMPREPLY[@]}}" """
    assert shell(complete, SCRIPT=installed("completions/snug"), TOOL=installed("bin/snug")).strip() == expected
