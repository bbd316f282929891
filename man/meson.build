# The pages come from running the commands. A subproject has no use for them.
if meson.is_subproject() or meson.is_cross_build()
  man_pages = disabler()
  subdir_done()
endif

# A folder, since only the commands know their subcommands.
man_pages = custom_target(
  'man-pages',
  input: [kvlane_exe, bench_exe],
  output: 'man1',
  command: [find_program('make-pages'), '@OUTPUT@', '@INPUT@'],
  install: true,
  install_dir: get_option('mandir'),
  install_tag: 'man',
)
