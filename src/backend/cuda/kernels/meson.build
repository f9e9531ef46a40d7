# NVRTC compiles these at run time, so the library carries their text.
names = []
texts = []
foreach name : ['argsort', 'cumsum', 'finish', 'fold', 'gather', 'gemm', 'map', 'norm', 'numbers', 'products', 'ptx',
                'resample', 'scatter', 'team', 'tensor', 'tensor_ptx', 'tiles', 'transpose']
  names += '"@0@.cuh"'.format(name)
  texts += '"' + fs.read(name + '.cuh').replace('\\', '\\\\').replace('"', '\\"').replace('\n', '\\n') + '"'
endforeach
configure_file(output: 'texts.h', configuration: {'KERNEL_NAMES': ', '.join(names), 'KERNEL_TEXTS': ', '.join(texts)})
