# Built as a user would: against the shared library and the public header alone.
foreach name : ['build_graph', 'run_model']
  executable(name, name + '.c', dependencies: snug_public)
endforeach
test('host_example', executable('host', 'host.c', dependencies: [snug_public, cc.find_library('m')]),
     env: 'OMP_WAIT_POLICY=passive')
