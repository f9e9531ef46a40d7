sources += files(
  'blocks.c',
  'compile.c',
  'dump.c',
  'graph.c',
  'identity.c',
  'merge.c',
  'overlap.c',
  'limits.c',
  'pipeline.c',
  'profile.c',
  'run.c',
  'sharing.c',
  'tune.c',
  'save.c',
)

sources += vcs_tag(input: 'source_id.h.in', output: 'source_id.h',
                   command: ['sh', '-c', 'find "$0" -name "*.[ch]" -print0 | LC_ALL=C sort -z | xargs -0 cat | sha256sum',
                             meson.project_source_root() / 'src'])
