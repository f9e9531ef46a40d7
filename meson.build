project('snug', 'c', version: '0.1.0', meson_version: '>=0.61',
        default_options: ['c_std=gnu11', 'buildtype=release', 'warning_level=2', 'default_library=both'])

cc = meson.get_compiler('c')
add_project_arguments('-D_GNU_SOURCE', '-ffp-contract=fast', '-fno-math-errno', '-Wshadow', '-Wvla',
                      '-Wno-missing-field-initializers', language: 'c')

includes = include_directories('include', 'src')
dependencies = [dependency('openmp'), dependency('threads'), dependency('jansson'), cc.find_library('m'),
                cc.find_library('protobuf-nanopb', has_headers: 'pb_decode.h')]
cc.has_header('uthash.h', required: true)

sources = []
kernels = []
subdir('src/base')
subdir('src/graph')
subdir('src/formats')
subdir('src/passes')
subdir('src/backend')
subdir('src/api')

libsnug = both_libraries('snug', sources, include_directories: includes, dependencies: dependencies,
                         link_whole: kernels, gnu_symbol_visibility: 'hidden', version: meson.project_version(),
                         install: true)

# The tool and the tests also use the library's internals.
snug_internal = declare_dependency(include_directories: includes, dependencies: dependencies,
                                   link_with: libsnug.get_static_lib())

subdir('tools')
subdir('tests')
