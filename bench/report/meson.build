# Where --peers looks for its program.
places = configuration_data()
places.set_quoted('SOURCE_DIR', meson.project_source_root() / 'bench')
places.set_quoted('BUILD_DIR', meson.project_build_root() / 'bench')
places.set_quoted('BINDIR', get_option('bindir'))
places.set_quoted('DATADIR', get_option('datadir'))
places.set_quoted('FULL_DATADIR', get_option('prefix') / get_option('datadir'))
configure_file(output: 'places.h', configuration: places)

report_sources = [
  files('command.c', 'document.c'),
  # Measuring
  files('children.c', 'cluster.c', 'machine.c', 'peers.c', 'step.c', 'suite.c'),
  # Drawing
  files('chart.c', 'markup.c', 'series.c', 'style.c'),
  files('page.c', 'page_hosts.c', 'page_kernels.c', 'page_links.c', 'page_peers.c'),
]
