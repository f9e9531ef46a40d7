# Each name is a cmocka program, test_NAME.c. The tests that go through the tool are pytest's: see conftest.py.
c_tests = [
  'api',
  'cgroup',
  'file',
  'model',
  'place',
  'reference',
  'solvers',
  'schedule',
  'shadow',
  'verify',
]

if get_option('fuzz')
  executable('fuzzer', 'fuzz/fuzz.c', '../tools/args.c', '../tools/conv_benchdnn.c', '../tools/conv_graph.c',
             '../tools/conv_miopen.c', '../tools/help.c', '../tools/progress.c', dependencies: snug_internal,
             c_args: '-DSNUG_VERSION=""', link_args: '-fsanitize=fuzzer')
endif

cmocka = dependency('cmocka', required: get_option('tests'))
if not cmocka.found()
  subdir_done()
endif

foreach name : c_tests
  program = executable('test_' + name, 'test_' + name + '.c', dependencies: [snug_internal, cmocka])
  test(name, program, protocol: 'tap', timeout: 600, env: ['CMOCKA_MESSAGE_OUTPUT=TAP', 'OMP_WAIT_POLICY=passive', 'SNUG_TUNING_DB='])
endforeach

# These compile and run sketched graphs against the reference.
differential = static_library('differential', 'differential/layer_moves.c', 'differential/plain_moves.c',
                              'differential/random_graph.c', 'differential/sketch.c', 'differential/trial.c',
                              dependencies: snug_internal)
foreach name : ['allocation', 'endurance', 'host', 'large', 'memory', 'random']
  program = executable('test_' + name, 'test_' + name + '.c', dependencies: [snug_internal, cmocka],
                       link_with: differential, link_args: name == 'allocation' ? ['-Wl,--wrap=mmap64'] : [])
  test(name, program, protocol: 'tap', timeout: 600, env: ['CMOCKA_MESSAGE_OUTPUT=TAP', 'OMP_WAIT_POLICY=passive', 'SNUG_TUNING_DB='])
endforeach
test('ops_manual', executable('ops_manual', 'ops_manual.c', dependencies: snug_internal), args: files('../docs/ops.md'))
