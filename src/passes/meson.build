sources += files(
  'packing.c',
  'place.c',
  'schedule.c',
  'shadow.c',
  'verify.c',
)
