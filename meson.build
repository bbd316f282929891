project(
  'kvlane',
  'c',
  version: '0.2.0',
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
    # GCC clears and copies structs with `rep`, whose start costs a tenth of a small op's time.
    '-mstringop-strategy=libcall',
  ),
  language: 'c',
)

public_include = include_directories('include')
private_include = include_directories('include', 'lib')

# Name everything that is missing at once: pip shows little else of a failed build.
missing_packages = []
foreach module, package : {
  'hwloc': 'libhwloc-dev',
  'jansson': 'libjansson-dev',
  'libibverbs': 'libibverbs-dev',
  'librdmacm': 'librdmacm-dev',
  'libsodium': 'libsodium-dev',
}
  if not dependency(module, required: false).found()
    missing_packages += package
  endif
endforeach
if missing_packages.length() > 0
  error(
    'kvlane needs system libraries that pkg-config can\'t find. On Debian and Ubuntu:',
    'apt-get install pkg-config', ' '.join(missing_packages),
  )
endif

subdir('lib')
subdir('tools')
meson.override_find_program('kvlane', kvlane_exe)

with_bench = get_option('bench').disable_auto_if(meson.is_subproject()).allowed()
with_examples = get_option('examples').disable_auto_if(meson.is_subproject()).allowed()
with_tests = get_option('tests').disable_auto_if(meson.is_subproject()).require(
  with_bench and with_examples,
  error_message: 'the tests run the benchmarks and the examples',
).allowed()

if with_bench
  subdir('bench')
  subdir('man')
endif
if get_option('python')
  subdir('python')
endif
if with_examples
  subdir('examples')
endif
if with_tests
  subdir('tests')
endif
