sources += files(
  'builders/elementwise.c',
  'builders/folds.c',
  'builders/movement.c',
  'builders/sources.c',
  'graph.c',
  'needs.c',
  'reference.c',
  'reference_expr.c',
  'reference_product.c',
  'reference_run.c',
  'rewrite.c',
)
