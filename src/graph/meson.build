sources += files(
  'builders/elementwise.c',
  'builders/folds.c',
  'builders/movement.c',
  'builders/sources.c',
  'graph.c',
  'needs.c',
  'rewrite.c',
)
