sources += files(
  'csv.c',
  'encoding.c',
  'npy.c',
  'ports.c',
  'protobuf.c',
)
