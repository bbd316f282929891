lib_dependencies = [
  dependency('threads'),
  dependency('hwloc', version: '>= 2.5'),
  dependency('libibverbs'),
  dependency('librdmacm'),
  dependency('libsodium'),
  dependency('jansson'),
  cc.find_library('m', required: false),
]

subdir('sum')
subdir('checkpoint')

lib_sources = files('api.c', 'api_counters.c', 'api_job.c', 'node.c')
foreach layer : ['base', 'mem', 'wire', 'net', 'link', 'cluster', 'message', 'store', 'server', 'worker']
  subdir(layer)
endforeach

static_lib = static_library(
  'kvlane',
  lib_sources,
  sum_sources,
  checkpoint_sources,
  include_directories: private_include,
  dependencies: lib_dependencies,
  link_whole: sum_variants,
  gnu_symbol_visibility: 'hidden',
  pic: true,
  install: true,
)

symbol_map = files('kvlane.map')
shared_lib = shared_library(
  'kvlane',
  dependencies: lib_dependencies,
  link_whole: static_lib,
  link_args: '-Wl,--version-script=' + meson.current_source_dir() / 'kvlane.map',
  link_depends: symbol_map,
  version: meson.project_version(),
  soversion: '0',
  install: true,
)

install_headers('../include/kvlane.h')

kvlane_dep = declare_dependency(link_with: shared_lib, include_directories: public_include)
meson.override_dependency('kvlane', kvlane_dep)

# The commands and the unit tests also use the internal (kvi_) functions.
internal_dep = declare_dependency(
  link_with: static_lib,
  include_directories: private_include,
  dependencies: lib_dependencies,
)

import('pkgconfig').generate(
  shared_lib,
  description: 'Moves and sums tensors between training processes',
  libraries: '${search_flag}',
  libraries_private: lib_dependencies,
  extra_cflags: '-I${headerdir}',
  variables: ['headerdir=${includedir}', 'search_flag=-L${libdir}'],
  # A program built against the build directory also finds the library there when it runs.
  uninstalled_variables: [
    'headerdir=${srcdir}/include',
    'search_flag=-Wl,-rpath,${prefix}/lib',
  ],
)
