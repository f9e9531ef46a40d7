kernel_sources = files(
  'attention.c',
  'byte_maps.c',
  'bytes.c',
  'copy.c',
  'folds.c',
  'gemm.c',
  'groups.c',
  'lookup.c',
  'map.c',
  'pool.c',
  'products.c',
  'ranks.c',
  'row_gradients.c',
  'rows.c',
  'sparse_gemm.c',
  'steps.c',
  'strassen.c',
  'table.c',
  'weights.c',
  'window.c',
  'winograd.c',
)

isa_flags = {'baseline': []}
# Tuned for no processor, GCC parks pointers in vector registers, where the next tile has to queue for them.
if host_machine.cpu_family() == 'x86_64'
  isa_flags += {'avx2': ['-mavx2', '-mfma', '-mf16c', '-mbmi', '-mtune=skylake'], 'avx512': ['-mavx512f', '-mavx512bw', '-mavx512dq', '-mavx512vl', '-mfma', '-mbmi', '-mprfchw', '-mtune=icelake-server']}
elif host_machine.cpu_family() == 'aarch64'
  isa_flags += {'neon': []}
endif

# A fuzzer explores the readers, and would only be slowed by tracing the kernels' loops.
kernel_flags = ['-ffp-contract=off'] + (get_option('fuzz') ? ['-fno-sanitize=fuzzer-no-link', '-fno-unroll-loops'] : [])

# The kernels are vectorised and unrolled by hand, so the compiler's own attempts only cost time. They also fuse
# their own multiply-adds: a compiler would fuse some copies of a loop only, and bits would depend on the box.
foreach isa, flags : isa_flags
  kernels += static_library('kernels_' + isa, kernel_sources, include_directories: includes, pic: true,
                            gnu_symbol_visibility: 'hidden', override_options: ['optimization=2'],
                            c_args: flags + kernel_flags + ['-DISA_HEADER="backend/kernels/isa/@0@.h"'.format(isa)])
endforeach
