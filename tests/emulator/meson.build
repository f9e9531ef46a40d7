# A test puts this folder on the library path for the driver, and compiler/ too if kernels are to run.
emulator_options = ['b_sanitize=none', 'b_coverage=false', 'optimization=2']
emulated_driver = shared_library('cuda', 'driver.c', 'instructions.c', 'threads.c', '../../src/base/dtype.c',
                                 soversion: 1, include_directories: includes, override_options: emulator_options,
                                 dependencies: [cuda, cc.find_library('m'), cc.find_library('dl')])
emulator_sources = meson.current_source_dir()

# Empty libraries hide the real ones, which need a real driver.
cuda_major = cc.get_define('CUDA_VERSION', prefix: '#include <cuda.h>', dependencies: cuda).to_int() / 1000
nothing = configure_file(output: 'nothing.c', command: ['echo', 'int nothing;'], capture: true)
shared_library('cublasLt', nothing, soversion: cuda_major, override_options: emulator_options)
shared_library('cudnn', nothing, soversion: 9, override_options: emulator_options)
subdir('compiler')
