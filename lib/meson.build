lib_dependencies = [
  dependency('threads'),
  dependency('hwloc', version: '>= 2.5'),
  dependency('libsodium'),
  dependency('jansson'),
  cc.find_library('m', required: false),
  cc.find_library('dl', required: false),
]
# link/rdma/library.c loads the libraries themselves.
rdma_headers = [
  dependency('libibverbs').partial_dependency(compile_args: true, includes: true),
  dependency('librdmacm').partial_dependency(compile_args: true, includes: true),
]

subdir('sum')
subdir('checkpoint')

lib_sources = files('api.c', 'api_counters.c', 'api_exports.c', 'api_groups.c', 'api_job.c', 'api_network.c', 'api_objects.c', 'api_state.c', 'api_tables.c', 'node.c', 'node_op.c')
lib_sources += files('standing.c')
foreach layer : ['base', 'mem', 'wire', 'store', 'net', 'link', 'engine', 'cluster', 'message', 'request', 'device', 'collective', 'server', 'worker']
  subdir(layer)
endforeach

static_lib = static_library(
  'kvlane',
  lib_sources,
  sum_sources,
  checkpoint_sources,
  include_directories: private_include,
  dependencies: [lib_dependencies, rdma_headers],
  link_whole: sum_variants,
  gnu_symbol_visibility: 'hidden',
  pic: true,
  install: true,
)

soversion = '0'
symbol_map = files('kvlane.map')
shared_lib = shared_library(
  'kvlane',
  dependencies: lib_dependencies,
  link_whole: static_lib,
  link_args: '-Wl,--version-script=' + meson.current_source_dir() / 'kvlane.map',
  link_depends: symbol_map,
  version: meson.project_version(),
  soversion: soversion,
  install: true,
)

# The commands and the unit tests also use the internal (kvi_) functions.
internal_dep = declare_dependency(
  link_with: static_lib,
  include_directories: private_include,
  dependencies: [lib_dependencies, rdma_headers],
)

# What other projects find. docs/installing.md describes it.

install_headers('../include/kvlane.h')
install_subdir('../include/kvlane', install_dir: get_option('includedir'), install_tag: 'devel')
# In a folder of their own, so that they can't shadow a real ps-lite or dmlc-core.
install_headers('../include/dmlc/logging.h', subdir: 'kvlane-ps/dmlc')
install_subdir(
  '../include/ps',
  install_dir: get_option('includedir') / 'kvlane-ps',
  exclude_files: '.clang-format',
  install_tag: 'devel',
)

kvlane_dep = declare_dependency(link_with: shared_lib, include_directories: public_include)
kvlane_ps_dep = declare_dependency(dependencies: [kvlane_dep, dependency('threads')])

foreach name, more : {'kvlane': [], 'kvlane-ps': dependency('threads')}
  foreach library : [shared_lib, static_lib]
    meson.override_dependency(
      name,
      declare_dependency(link_with: library, include_directories: public_include, dependencies: more),
      static: library.full_path() == static_lib.full_path(),
    )
  endforeach
endforeach

pkgconfig = import('pkgconfig')

# Given the target itself, meson would put lib/ on the include path of the uninstalled file.
pkgconfig.generate(
  name: 'kvlane',
  description: 'Moves and sums tensors between training processes',
  libraries: ['${search_flags}', '-lkvlane'],
  libraries_private: lib_dependencies,
  extra_cflags: '-I${headerdir}',
  variables: ['headerdir=${includedir}', 'search_flags=-L${libdir}'],
  # A program built against the build directory also finds the library there when it runs.
  unescaped_uninstalled_variables: [
    'headerdir=' + (meson.project_source_root() / 'include').replace(' ', '\\ '),
    'search_flags=-L@0@ -Wl,-rpath,@0@'.format(meson.current_build_dir().replace(' ', '\\ ')),
  ],
)
pkgconfig.generate(
  name: 'kvlane-ps',
  description: 'The C++ API of ps-lite, on kvlane',
  requires: 'kvlane = ' + meson.project_version(),
  libraries: '-pthread',
  subdirs: 'kvlane-ps',
  extra_cflags: '-pthread',
)

# Relative to the package's own folder, so that an installation can be moved.
cmake_dir = get_option('libdir') / 'cmake' / 'kvlane'
foreach name : ['kvlane-config', 'kvlane-config-version']
  configure_file(
    input: '../cmake' / name + '.cmake.in',
    output: name + '.cmake',
    format: 'cmake@',
    configuration: {
      'VERSION': meson.project_version(),
      'SOVERSION': soversion,
      'CMAKEDIR': get_option('prefix') / cmake_dir,
      'INCLUDEDIR': get_option('prefix') / get_option('includedir'),
    },
    install_dir: cmake_dir,
    install_tag: 'devel',
  )
endforeach
