sources += files(
  'cgroup.c',
  'dtype.c',
  'file.c',
  'fork.c',
  'held.c',
  'pool.c',
  'shape.c',
  'text.c',
  'units.c',
)
