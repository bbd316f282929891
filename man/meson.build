man_pages = []
if meson.is_subproject()
  subdir_done()
endif

# Each section is a folder, since only the header and the commands know what pages it has.
sections = {
  'man3': [find_program('api-page'), files('../include/kvlane.h'), meson.project_version(), '@OUTPUT@', '@DEPFILE@'],
}
help2man = find_program('help2man', required: false)
if help2man.found() and not meson.is_cross_build()
  sections += {'man1': [find_program('command-pages'), help2man, '@OUTPUT@', kvlane_exe, bench_exe]}
endif

foreach section, command : sections
  man_pages += custom_target(
    output: section,
    command: command,
    kwargs: section == 'man3' ? {'depfile': 'man3.d'} : {},
    install: true,
    install_dir: get_option('mandir'),
    install_tag: 'man',
  )
endforeach
