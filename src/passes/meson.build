sources += files(
  'copies.c',
  'first_fit.c',
  'fold.c',
  'fuse.c',
  'layout.c',
  'packing.c',
  'place.c',
  'schedule.c',
  'search.c',
  'shadow.c',
  'simplify.c',
  'verify.c',
)
