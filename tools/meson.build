snug_tool = executable('snug', files(
  'args.c',
  'bench.c',
  'compile.c',
  'conv.c',
  'conv_benchdnn.c',
  'conv_descriptor.c',
  'conv_graph.c',
  'conv_log.c',
  'conv_miopen.c',
  'conv_report.c',
  'dump.c',
  'help.c',
  'load.c',
  'main.c',
  'operands.c',
  'options.c',
  'pack.c',
  'progress.c',
  'run.c',
  'seeded.c',
  'tune.c',
), dependencies: snug_internal, c_args: '-DSNUG_VERSION="@0@"'.format(meson.project_version()), install: true,
   install_tag: 'bin')

install_data('completion.bash', rename: 'snug', install_dir: get_option('datadir') / 'bash-completion/completions')
if meson.can_run_host_binaries()
  custom_target('manual', output: 'snug.1', command: [snug_tool, '--manual'], capture: true, install: true,
                install_dir: get_option('mandir') / 'man1')
endif
