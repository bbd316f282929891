# Where kvlane-bench looks for its Python.
places = configuration_data()
places.set_quoted('SOURCE_DIR', meson.project_source_root())
places.set_quoted('BUILD_DIR', meson.project_build_root())
places.set_quoted('BINDIR', get_option('bindir'))
places.set_quoted('DATADIR', get_option('datadir'))
places.set_quoted('FULL_DATADIR', get_option('prefix') / get_option('datadir'))
configure_file(output: 'places.h', configuration: places)

report_sources = [
  files('command.c', 'compare.c', 'document.c', 'python.c', 'scripts.c'),
  files('children.c', 'cluster.c', 'machine.c', 'peers.c', 'step.c', 'suite.c'),
]

install_subdir(
  '../../python/kvlane_report',
  install_dir: get_option('datadir') / 'kvlane' / 'python',
  exclude_directories: '__pycache__',
)
