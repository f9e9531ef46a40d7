sources += files(
  'blocks.c',
  'compile.c',
  'dump.c',
  'graph.c',
  'pipeline.c',
  'profile.c',
  'run.c',
  'tune.c',
  'graph.c',
)
