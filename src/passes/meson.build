sources += files(
  'copies.c',
  'fold.c',
  'fuse.c',
  'layout.c',
  'simplify.c',
  'packing.c',
  'place.c',
  'schedule.c',
  'shadow.c',
  'verify.c',
)
