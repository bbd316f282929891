lib_dependencies = [
  dependency('threads'),
  dependency('hwloc', version: '>= 2.0'),
  dependency('libibverbs'),
  dependency('librdmacm'),
  dependency('libsodium'),
  cc.find_library('m', required: false),
]

subdir('sum')

lib_sources = files(
  'base/error.c',
  'base/heap.c',
  'base/log.c',
  'base/option_table.c',
  'base/options.c',
  'base/parse.c',
  'base/slab.c',
  'base/text.c',
  'base/thread.c',
)

# The commands and the unit tests link this for the internal (kvi_) functions.
internal_lib = static_library(
  'kvlane-internal',
  lib_sources,
  sum_sources,
  include_directories: private_include,
  dependencies: lib_dependencies,
  link_whole: sum_variants,
  gnu_symbol_visibility: 'hidden',
  pic: true,
)
internal_dep = declare_dependency(
  link_with: internal_lib,
  include_directories: private_include,
  dependencies: lib_dependencies,
)
