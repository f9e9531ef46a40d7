sources += files(
  'encoding.c',
  'npy.c',
  'ports.c',
  'protobuf.c',
)
