option_printer = executable('print-options', 'print_options.c', dependencies: internal_dep)
options_page = find_program('options-page')

run_target(
  'update-options',
  command: [options_page, '--write', option_printer, files('../../docs/options.md')],
)

sanitizers = get_option('b_sanitize')
project_env = environment({
  'SOURCE_DIR': meson.project_source_root(),
  'BUILD_DIR': meson.project_build_root(),
  'PROJECT_VERSION': meson.project_version(),
  'INSTALL_PREFIX': get_option('prefix'),
  'INSTALL_BINDIR': get_option('prefix') / get_option('bindir'),
  'INSTALL_LIBDIR': get_option('prefix') / get_option('libdir'),
  # A program that links a sanitized library needs the same run-time libraries.
  'SANITIZE_FLAG': sanitizers == 'none' ? '-fno-sanitize=all' : '-fsanitize=' + sanitizers,
})

project_tests = ['links', 'programs', 'sources', 'summary']
# Instrumentation brings symbols and data of its own.
if sanitizers == 'none' and not get_option('b_coverage')
  project_tests += ['abi', 'calls', 'symbols']
endif

foreach name : project_tests
  test(
    'project-' + name,
    find_program(name + '.sh'),
    env: project_env,
    depends: [shared_lib, static_lib, kvlane_exe, bench_exe, man_pages, option_printer],
    protocol: 'tap',
    timeout: 300,
  )
endforeach
