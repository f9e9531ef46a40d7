python = import('python').find_installation(pure: false)
python.install_sources(
  'snug/__init__.py',
  'snug/_graph.py',
  'snug/_library.py',
  'snug/_plan.py',
  'snug/_ports.py',
  'snug/_program.py',
  'snug/backend.py',
  'snug/py.typed',
  subdir: 'snug',
)

shared_module('snug', sealed, dependencies: dependencies, install: true, install_dir: python.get_install_dir() / 'snug',
              install_tag: 'python-runtime')
