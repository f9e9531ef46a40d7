sources += files(
  'csv.c',
  'json_read.c',
  'json_text.c',
  'json_write.c',
  'npy.c',
  'onnx.c',
  'onnx_tensor.c',
  'ports.c',
  'protobuf.c',
  'saved_read.c',
  'saved_write.c',
)

subdir('dump')
