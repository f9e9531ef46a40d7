# Each name is a cmocka program, test_NAME.c. The tests that go through the tool are pytest's: see conftest.py.
c_tests = [
  'allocation',
  'api',
  'cgroup',
  'endurance',
  'file',
  'host',
  'large',
  'memory',
  'model',
  'place',
  'random',
  'reference',
  'solvers',
  'schedule',
  'shadow',
  'sharing',
  'verify',
]

if get_option('fuzz')
  executable('fuzzer', 'fuzz/fuzz.c', '../tools/args.c', '../tools/conv_benchdnn.c', '../tools/conv_descriptor.c',
             '../tools/conv_graph.c', '../tools/conv_log.c', '../tools/conv_miopen.c', '../tools/help.c',
             '../tools/pack.c', '../tools/progress.c',
             dependencies: snug_internal, c_args: '-DSNUG_VERSION=""', link_args: '-fsanitize=fuzzer')
endif

cmocka = dependency('cmocka', required: get_option('tests'))
if not cmocka.found()
  subdir_done()
endif

if has_cuda
  subdir('emulator')
endif

environment = ['CMOCKA_MESSAGE_OUTPUT=TAP', 'OMP_WAIT_POLICY=passive', 'SNUG_TUNING_DB=']

# Resident memory would be the sanitizer's or the emulator's, and an emulator keeps a record of each page of a mapping.
left_out = get_option('b_sanitize') != 'none' ? ['endurance'] : []
left_out += meson.is_cross_build() ? ['endurance', 'large'] : []

# Tests may also sketch graphs, and run them against the reference.
differential = static_library('differential', 'differential/layer_moves.c', 'differential/plain_moves.c',
                              'differential/random_graph.c', 'differential/sketch.c', 'differential/trial.c',
                              dependencies: snug_internal)

foreach name : c_tests
  program = executable('test_' + name, 'test_' + name + '.c', dependencies: [snug_internal, cmocka],
                       link_with: differential, link_args: name == 'allocation' ? ['-Wl,--wrap=mmap64'] : [])
  if meson.is_cross_build() and name == 'random'
    # Under an emulator it cannot start itself anew.
    test(name, program, args: ['seeds', '0', '200'], timeout: 600, env: environment)
  elif name not in left_out
    test(name, program, protocol: 'tap', timeout: 600, env: environment)
  endif
endforeach
test('ops_manual', executable('ops_manual', 'ops_manual.c', dependencies: snug_internal), args: files('../docs/ops.md'))
