python = import('python').find_installation(pure: false)
python.install_sources(
  'snug/__init__.py',
  'snug/_cuda.py',
  'snug/_graph.py',
  'snug/_library.py',
  'snug/_plan.py',
  'snug/_ports.py',
  'snug/_program.py',
  'snug/backend.py',
  'snug/py.typed',
  subdir: 'snug',
)
python.install_sources(
  'snug/torch/__init__.py',
  'snug/torch/_backend.py',
  'snug/torch/_decompositions.py',
  'snug/torch/_frozen.py',
  'snug/torch/_layer_rules.py',
  'snug/torch/_lowering.py',
  'snug/torch/_memory.py',
  'snug/torch/_report.py',
  'snug/torch/_rules.py',
  'snug/torch/_saving.py',
  'snug/torch/_schedule.py',
  'snug/torch/_segment.py',
  'snug/torch/_split.py',
  'snug/torch/_tidying.py',
  'snug/torch/_values.py',
  subdir: 'snug/torch',
)

shared_module('snug', sealed, dependencies: dependencies, install: true, install_dir: python.get_install_dir() / 'snug',
              install_tag: 'python-runtime')
