sources += files(
  'blocks.c',
  'compile.c',
  'pipeline.c',
  'profile.c',
  'run.c',
  'graph.c',
)
