sources += files(
  'dtype.c',
  'file.c',
  'pool.c',
  'shape.c',
  'units.c',
)
