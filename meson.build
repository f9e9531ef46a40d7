project('snug', 'c', version: '0.1.0', meson_version: '>=0.61',
        default_options: ['c_std=gnu11', 'buildtype=release', 'warning_level=2'])

cc = meson.get_compiler('c')
fs = import('fs')
add_project_arguments('-D_GNU_SOURCE', '-ffp-contract=fast', '-fno-math-errno', '-Wshadow', '-Wvla',
                      '-Wno-missing-field-initializers', language: 'c')
if get_option('b_sanitize') != 'none'
  add_project_arguments('-DIS_SANITIZED', language: 'c')
endif

includes = include_directories('include', 'src')
dependencies = [dependency('openmp'), dependency('threads'), dependency('jansson'), cc.find_library('m'),
                cc.find_library('dl')]
# Only its header: the library is loaded when a solver wants it.
openblas = dependency('openblas').partial_dependency(compile_args: true, includes: true)
nanopb = cc.find_library('protobuf-nanopb', has_headers: 'pb_decode.h')
cc.has_header('uthash.h', required: true)
cc.has_header('xxhash.h', required: true)

# Likewise for CUDA, so that the same binary runs without it. The toolkit is found by its compiler.
wants_cuda = get_option('cuda').disable_auto_if(meson.is_cross_build())
nvcc = find_program('nvcc', '/usr/local/cuda/bin/nvcc', required: wants_cuda)
has_cuda = nvcc.found()
cuda = []
if has_cuda
  cuda = declare_dependency(compile_args: '-idirafter' + fs.parent(fs.parent(nvcc.full_path())) / 'include')
  foreach header : ['cuda.h', 'nvrtc.h', 'cublasLt.h', 'cudnn_graph.h']
    has_cuda = has_cuda and cc.has_header(header, dependencies: cuda, required: wants_cuda)
  endforeach
endif

sources = []
kernels = []
subdir('src/base')
subdir('src/graph')
subdir('src/formats')
subdir('src/passes')
subdir('src/backend')
subdir('src/api')

# Tuned for no processor, GCC clears and copies shapes and boxes with string instructions, which are slow to start.
tuning = host_machine.cpu_family() == 'x86_64' ? ['-mtune=icelake-server'] : []

# The tool and the tests also use the library's internals.
internals = static_library('snug_internals', sources, include_directories: includes,
                           dependencies: [dependencies, nanopb, openblas, cuda], link_whole: kernels,
                           c_args: tuning, gnu_symbol_visibility: 'hidden', pic: true)
snug_internal = declare_dependency(include_directories: includes, dependencies: dependencies, link_with: internals)

# Users get one object, nanopb included, in which only the snug_ symbols are global: no other name can clash with
# theirs, even in the static library.
library_folders = meson.is_cross_build() ? get_option('c_link_args') : []
merged = custom_target('merged', input: internals, output: 'merged.o',
                       command: [cc.cmd_array(), '-r', '-nostdlib', '-o', '@OUTPUT@', '-Wl,--whole-archive', '@INPUT@',
                                 '-Wl,--no-whole-archive', library_folders, '-lprotobuf-nanopb'])
sealed = custom_target('sealed', input: merged, output: 'snug.o',
                       command: [find_program('objcopy'), '--wildcard', '--keep-global-symbol=snug_*', '@INPUT@',
                                 '@OUTPUT@'])
shared = shared_library('snug', sealed, dependencies: dependencies, version: meson.project_version(), install: true)
static_library('snug', sealed, install: true)
snug_public = declare_dependency(include_directories: 'include', link_with: shared)

install_headers('include/snug.h')
import('pkgconfig').generate(name: 'snug', description: 'A graph compiler that plans memory to the byte',
                             libraries: ['-L${libdir}', '-lsnug'], libraries_private: dependencies)

subdir('tools')
subdir('examples')
subdir('tests')
if get_option('python')
  subdir('python')
endif
