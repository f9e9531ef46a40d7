snug_tool = executable('snug', files(
  'args.c',
  'main.c',
  'options.c',
  'pack.c',
  'progress.c',
  'run.c',
), dependencies: snug_internal, c_args: '-DSNUG_VERSION="@0@"'.format(meson.project_version()), install: true)
