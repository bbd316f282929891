project(
  'kvlane',
  'c',
  version: '0.1.0',
  license: 'Apache-2.0',
  meson_version: '>= 1.0.0',
  default_options: ['c_std=c11', 'warning_level=2', 'buildtype=debugoptimized'],
)

cc = meson.get_compiler('c')

add_project_arguments(
  '-D_GNU_SOURCE',
  # A sum has the same bits everywhere only if the compiler fuses nothing on its own.
  '-ffp-contract=off',
  cc.get_supported_arguments(
    '-Wformat=2',
    '-Wmissing-prototypes',
    '-Wshadow',
    '-Wstrict-prototypes',
    '-Wvla',
    # Messages are cut to their buffers on purpose.
    '-Wno-format-truncation',
  ),
  language: 'c',
)

public_include = include_directories('include')
private_include = include_directories('include', 'lib')

subdir('lib')
subdir('tools')
subdir('bench')
subdir('examples')
subdir('tests')
