sources += files(
  'dtype.c',
  'pool.c',
  'shape.c',
)
